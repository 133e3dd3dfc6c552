{{/* A parent chart's definitions replace ours, so none has a name that `helm create` would give. */}}

{{- define "quorate.etcd.name" -}}
{{- $name := .Values.name | default (ternary .Release.Name (printf "%s-%s" .Release.Name (lower .Chart.Name)) .Chart.IsRoot) }}
{{- /* Not shortened, since two clusters could then get one name. */}}
{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,50}[a-z0-9])?$" $name) }}
{{- fail (printf "name: %q must start with a letter, hold only lower-case letters, digits and '-', and be at most 52 characters long" $name) }}
{{- end }}
{{- $name }}
{{- end }}

{{/* Takes the context, an ending for the name, and labels of the object's own. */}}
{{- define "quorate.etcd.metadata" -}}
{{- $root := first . -}}
{{- $labels := dict "app.kubernetes.io/name" "etcd-cluster" "app.kubernetes.io/instance" $root.Release.Name "app.kubernetes.io/managed-by" $root.Release.Service -}}
name: {{ print (include "quorate.etcd.name" $root) (index . 1) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- merge $labels (index . 2 | default dict) | toYaml | nindent 2 }}
{{- end }}

{{- define "quorate.etcd.spec" -}}
{{ mergeOverwrite (include "quorate.etcd.baseSpec" . | fromYaml) (.Values.spec | default dict) | toYaml }}
{{- end }}

{{/* The EtcdCluster's spec, before the value `spec` is laid over it. */}}
{{- define "quorate.etcd.baseSpec" -}}
size: {{ .Values.size }}
{{- range $field := list "version" "repository" "allowFrom" }}
{{- with get $.Values $field }}
{{ dict $field . | toYaml }}
{{- end }}
{{- end }}
{{- if or .Values.resources .Values.storage.size .Values.storage.className }}
pod:
  {{- with .Values.resources }}
  resources: {{ toJson . }}
  {{- end }}
  {{- if or .Values.storage.size .Values.storage.className }}
  persistentVolumeClaimSpec:
    accessModes: [ReadWriteOnce]
    {{- with .Values.storage.className }}
    storageClassName: {{ quote . }}
    {{- end }}
    {{- with .Values.storage.size }}
    resources: {requests: {storage: {{ quote . }}}}
    {{- end }}
  {{- end }}
{{- end }}
{{- with .Values.auth }}
{{- if .enabled }}
{{- $join := dig "bootstrap" "join" dict ($.Values.spec | default dict) }}
{{- if and $join (not $join.authSecret) }}
{{- fail "spec.bootstrap.join has no authSecret, so auth.enabled would lock its clients out: turn that off or, once they can log in, remove the join" }}
{{- end }}
{{- $auth := dict }}
{{- with .rootSecret }}{{ $_ := set $auth "rootSecret" . }}{{ end }}
{{- with .users }}{{ $_ := set $auth "users" . }}{{ end }}
auth: {{ toJson $auth }}
{{- else if or .rootSecret .users }}
{{- fail "auth.rootSecret and auth.users need auth.enabled" }}
{{- end }}
{{- end }}
{{- with .Values.tls }}
{{- if and .enabled (eq .clientCertificates "Optional") (not $.Values.auth.enabled) }}
{{- fail "tls.clientCertificates: Optional would let anybody in without auth.enabled" }}
{{- else if .enabled }}
TLS:
  auto:
    clientCertificates: {{ .clientCertificates }}
    {{- with .extraNames }}
    extraNames: {{ toJson . }}
    {{- end }}
{{- else if or .extraNames (eq .clientCertificates "Optional") }}
{{- fail "tls.extraNames and tls.clientCertificates need tls.enabled" }}
{{- end }}
{{- end }}
{{- if and .Values.backup.enabled .Values.backup.recipients }}
recovery:
  recipients: {{ toJson .Values.backup.recipients }}
{{- end }}
{{- end }}
