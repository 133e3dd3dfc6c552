{{/* Every file in this folder but _operator.tpl is the same in all three operators' charts; `just lint` checks that. */}}
{{/* A parent chart's definitions replace ours, so none has a name that `helm create quorate` would give. */}}

{{/* Fixed, because the Lease of this name is the install's identity: one install of a chart in a namespace. */}}
{{- define "quorate.install" -}}
quorate-{{ .Chart.Annotations.operator }}
{{- end }}

{{- define "quorate.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag }}
{{- end }}

{{- define "quorate.selector" -}}
app.kubernetes.io/name: {{ .Chart.Annotations.operator }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "quorate.objectLabels" -}}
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
name: {{ include "quorate.install" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "quorate.objectLabels" . | nindent 2 }}
{{- end }}

{{/* The metadata of a further object. Takes the context, an ending for the name, and labels of its own. */}}
{{- define "quorate.extra" -}}
{{- $root := first . -}}
name: {{ include "quorate.install" $root }}-{{ index . 1 }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- merge (dict) (index . 2) (include "quorate.objectLabels" $root | fromYaml) | toYaml | nindent 2 }}
{{- end }}
