{{- /* Nothing is generated here, so each rendering is the same. The operator makes passwords, keys and certificates. */ -}}
apiVersion: etcd.database.coreos.com/v1beta2
kind: EtcdCluster
metadata:
  {{- include "quorate.etcd.metadata" (list . "" dict) | nindent 2 }}
spec:
  {{- mergeOverwrite (include "quorate.etcd.spec" . | fromYaml) (.Values.spec | default dict) | toYaml | nindent 2 }}
