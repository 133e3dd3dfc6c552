{{- /* Nothing is generated here, so each rendering is the same. The operator makes passwords, keys and certificates. */ -}}
apiVersion: etcd.database.coreos.com/v1beta2
kind: EtcdCluster
metadata:
  {{- include "quorate.etcd.metadata" (list . "" dict) | nindent 2 }}
spec:
  {{- include "quorate.etcd.spec" . | nindent 2 }}
