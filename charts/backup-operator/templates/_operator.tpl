{{- define "backup-operator.args" -}}
- --max-concurrent-backups={{ .Values.maxConcurrentBackups }}
{{- if .Values.ambientCredentials }}
- --ambient-credentials
{{- end }}
{{- end }}

{{/* The operator checks at its start that it has the permissions of rules.yaml, which is compiled into it. */}}
{{- define "backup-operator.rules" -}}
{{ .Files.Get "rules.yaml" | trim }}
{{- end }}

{{- define "backup-operator.notes" -}}
Then schedule a backup, as docs/backup.md shows, and follow it:

  kubectl get etcdbackups --all-namespaces --watch
{{- end }}
