{{- with .Values.backup }}
{{- if .enabled }}
{{- $stores := list }}
{{- range $store := list "s3" "abs" "gcs" "oss" }}
{{- if get $.Values.backup $store }}{{ $stores = append $stores $store }}{{ end }}
{{- end }}
{{- if ne (len $stores) 1 }}
{{- fail "backup: set exactly one of s3, abs, gcs and oss" }}
{{- end }}
{{- $store := first $stores }}
{{- $_ := required (printf "backup.%s.path must be set, as <bucket>/<key>" $store) (get . $store).path }}
apiVersion: etcd.database.coreos.com/v1beta2
kind: EtcdBackup
metadata:
  {{- include "quorate.etcd.metadata" (list $ "" dict) | nindent 2 }}
spec:
  etcdCluster: {name: {{ include "quorate.etcd.name" $ | quote }}}
  storageType: {{ upper $store }}
  {{ $store }}:
    {{- get . $store | toYaml | nindent 4 }}
  compression: zstd
  {{- with .recipients }}
  encryption:
    recipients: {{ toJson . }}
  {{- end }}
  backupPolicy:
    continuous: true
    schedule: {{ quote .schedule }}
    {{- with .retention }}
    retention: {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
