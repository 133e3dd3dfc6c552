{{- define "backup-operator.args" -}}
{{- end }}

{{- define "backup-operator.rules" -}}
# Its own kind.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdbackups]
  verbs: [get, list, watch]
# Report, and keep a schedule's cursor.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdbackups/status]
  verbs: [update]
# The store credentials and client certificate that a backup names, one at a time.
- apiGroups: [""]
  resources: [secrets]
  verbs: [get]
{{- end }}
