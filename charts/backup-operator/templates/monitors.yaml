{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "quorate.extra" (list $ "metrics" .labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "quorate.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .interval }}
      # An object's series name its namespace, not the operator's.
      honorLabels: true
      # For a Prometheus with overrideHonorLabels.
      metricRelabelings:
        - {action: replace, sourceLabels: [exported_namespace], regex: (.+), targetLabel: namespace}
{{- if .members }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "quorate.extra" (list $ "members" .labels) | nindent 2 }}
spec:
  {{- if ne $.Values.watch "namespace" }}
  namespaceSelector: {any: true}
  {{- end }}
  selector:
    matchLabels: {app: etcd}
    matchExpressions:
      - {key: etcd_cluster, operator: Exists}
  podTargetLabels: [etcd_cluster]
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .interval }}
{{- end }}
{{- end }}
{{- end }}
{{- if (.Values.monitoring.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "quorate.extra" (list . "dashboard" .Values.monitoring.dashboard.labels) | nindent 2 }}
data:
  quorate.json: |
    {{- .Files.Get "dashboard.json" | trim | nindent 4 }}
{{- end }}
