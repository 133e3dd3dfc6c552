{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "quorate.etcd.metadata" (list . "" .Values.monitoring.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {app: etcd, etcd_cluster: {{ include "quorate.etcd.name" . | quote }}}
  # The alerts and the dashboard go by this label.
  podTargetLabels: [etcd_cluster]
  podMetricsEndpoints:
    - port: metrics
{{- end }}
