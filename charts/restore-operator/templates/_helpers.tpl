{{/* Every file in this folder but _operator.tpl is the same in all three charts; `just lint` checks that. */}}

{{/* Fixed, because the Lease of this name is the install's identity: one install of a chart in a namespace. */}}
{{- define "quorate.name" -}}
quorate-{{ .Chart.Name }}
{{- end }}

{{- define "quorate.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag }}
{{- end }}

{{- define "quorate.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "quorate.labels" -}}
{{ include "quorate.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/component: operator
app.kubernetes.io/part-of: quorate
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- with .Values.commonLabels }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "quorate.metadata" -}}
name: {{ include "quorate.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "quorate.labels" . | nindent 2 }}
{{- end }}

{{/* The metadata of a further object. Takes the context, an ending for the name, and labels of its own. */}}
{{- define "quorate.extra" -}}
{{- $root := first . -}}
name: {{ include "quorate.name" $root }}-{{ index . 1 }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- merge (dict) (index . 2) (include "quorate.labels" $root | fromYaml) | toYaml | nindent 2 }}
{{- end }}
