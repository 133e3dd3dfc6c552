{{- /* An install that is confined to its namespace makes nothing outside it. */}}
{{- if and (ne (toString .Values.aggregateRoles) "false") (or .Values.crds.install (ne .Values.watch "namespace")) }}
{{- $resource := printf "etcd%ss" (trimSuffix "-operator" .Chart.Annotations.operator) }}
{{- $scale := eq $resource "etcdclusters" | ternary ", etcdclusters/scale" "" }}
{{- $name := printf "%s:%s" (include "quorate.install" .) .Release.Namespace -}}
# Kubernetes passes the rights of view on to edit and admin.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ print $name ":view" | quote }}
  labels:
    {{- include "quorate.objectLabels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [etcd.database.coreos.com]
    resources: [{{ $resource }}, {{ $resource }}/status{{ $scale }}]
    verbs: [get, list, watch]
---
# Not for edit: a write can replace a cluster's data, prune its backups, or make an operator call any address.
# Nobody gets to write status, where the operators record what they have decided.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ print $name ":admin" | quote }}
  labels:
    {{- include "quorate.objectLabels" . | nindent 4 }}
    {{- /* With it, the admin of any namespace could reach all the buckets of the operator's cloud identity. */}}
    {{- if not .Values.ambientCredentials }}
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    {{- end }}
rules:
  - apiGroups: [etcd.database.coreos.com]
    resources: [{{ $resource }}{{ $scale }}]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- end }}
