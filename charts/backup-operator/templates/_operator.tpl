{{- define "backup-operator.args" -}}
- --max-concurrent-backups={{ .Values.maxConcurrentBackups }}
{{- if .Values.ambientCredentials }}
- --ambient-credentials
{{- end }}
{{- end }}

{{- define "backup-operator.rules" -}}
# Its own kind. The only patch removes the finalizer that coreos/etcd-operator put on schedules.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdbackups]
  verbs: [get, list, watch, patch]
# Report, and keep a schedule's cursor.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdbackups/status]
  verbs: [update]
# Find a named cluster's members, and keep away from one that is being defragmented.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdclusters]
  verbs: [get, list]
# The store credentials, client certificate and password that a backup names, one at a time.
- apiGroups: [""]
  resources: [secrets]
  verbs: [get]
{{- end }}
