{{- with .Values.drill }}
{{- if .enabled }}
{{- if not $.Values.backup.enabled }}
{{- fail "drill.enabled needs backup.enabled" }}
{{- else if and $.Values.backup.recipients (not .decryptionSecret) }}
{{- fail "drill.decryptionSecret must name a Secret with the private key of one of backup.recipients" }}
{{- end }}
apiVersion: etcd.database.coreos.com/v1beta2
kind: EtcdRestore
metadata:
  {{- include "quorate.etcd.metadata" (list $ "-drill" dict) | nindent 2 }}
spec:
  etcdBackup: {name: {{ include "quorate.etcd.name" $ | quote }}}
  {{- with .decryptionSecret }}
  decryptionSecret: {{ quote . }}
  {{- end }}
  drill:
    schedule: {{ quote .schedule }}
    {{- with .expect }}
    expect: {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
