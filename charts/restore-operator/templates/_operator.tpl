{{/* Donor pods run the operator's own image. */}}
{{- define "restore-operator.args" -}}
- {{ print "--image=" (include "quorate.image" .) | quote }}
- --image-pull-policy={{ .Values.image.pullPolicy }}
{{- if .Values.ambientCredentials }}
- --ambient-credentials
{{- end }}
{{- end }}

{{- define "restore-operator.rules" -}}
# Its own kind. Patching is for the finalizer that keeps a donor through a switch.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdrestores]
  verbs: [get, list, watch, patch]
# Take the store from the EtcdBackup that a restore names.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdbackups]
  verbs: [get]
# Report, and offer the staged data to the cluster operator.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdrestores/status]
  verbs: [update]
# Follow the target's side of the restore.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdclusters]
  verbs: [get, list, watch]
# The donor pod.
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, create, delete]
# The Service that names the donor, so that a replacement has the same address.
- apiGroups: [""]
  resources: [services]
  verbs: [get, create, delete]
# Read the Secrets that a restore names; make and remove the donor's throwaway certificates.
- apiGroups: [""]
  resources: [secrets]
  verbs: [get, create, delete]
{{- end }}
