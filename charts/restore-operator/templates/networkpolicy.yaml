{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "quorate.metadata" $ | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "quorate.selector" $ | nindent 6 }}
  policyTypes: [Ingress{{ if .egress }}, Egress{{ end }}]
  {{- /* A rule with no peers would admit everybody. */}}
  {{- with .metricsFrom }}
  ingress:
    - ports: [{port: metrics}]
      from:
        {{- toYaml . | nindent 8 }}
  {{- end }}
  {{- with .egress }}
  egress:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
