{{- define "backup-operator.args" -}}
- --max-concurrent-backups={{ .Values.maxConcurrentBackups }}
{{- if .Values.ambientCredentials }}
- --ambient-credentials
{{- end }}
{{- end }}

{{/* The operator checks at its start that it has the rights of rules.yaml, which is compiled into it. */}}
{{- define "backup-operator.rules" -}}
{{ .Files.Get "rules.yaml" | trim }}
{{- end }}
