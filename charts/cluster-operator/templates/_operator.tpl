{{- define "cluster-operator.args" -}}
- --probe-period={{ .Values.probePeriod }}
{{- end }}

{{/* The operator checks at its start that it has the rights of rules.yaml, which is compiled into it. */}}
{{- define "cluster-operator.rules" -}}
{{ .Files.Get "rules.yaml" | trim }}
{{- if ne .Values.watch "namespace" }}
# Tell a dead node from a drained one, when a member's volume is tied to it.
- apiGroups: [""]
  resources: [nodes]
  verbs: [get]
{{- end }}
{{- end }}
