{{/* A restore's pods run the operator's own image. */}}
{{- define "restore-operator.args" -}}
- {{ print "--image=" (include "quorate.image" .) | quote }}
- --image-pull-policy={{ .Values.image.pullPolicy }}
{{- if .Values.ambientCredentials }}
- --ambient-credentials
{{- end }}
{{- end }}

{{/* The operator checks at its start that it has the permissions of rules.yaml, which is compiled into it. */}}
{{- define "restore-operator.rules" -}}
{{ .Files.Get "rules.yaml" | trim }}
# Take the user that OpenShift assigns to a namespace. The operator also works without this.
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get]
# Ask for the least that a seed's prover is allowed. Without this it asks for as much as a member.
- apiGroups: [""]
  resources: [limitranges]
  verbs: [list]
{{- end }}

{{- define "restore-operator.notes" -}}
A restore also needs the cluster operator. A drill does not, and shows that your backups can be restored:
docs/restore.md has both. To follow them:

  kubectl get etcdrestores --all-namespaces --watch
{{- end }}
