{{- $name := include "quorate.install" . }}
{{- $all := ne .Values.watch "namespace" }}
{{- $kind := ternary "ClusterRole" "Role" $all }}
{{- /* A ClusterRole has no namespace to tell two installs apart, so its name does. */}}
{{- $served := ternary (printf "%s:%s" $name .Release.Namespace) $name $all -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "quorate.metadata" . | nindent 2 }}
  {{- with (.Values.serviceAccount).annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-lease
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "quorate.objectLabels" . | nindent 4 }}
rules:
  # Hold its own Lease, or watch it as a standby.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, list, watch, update]
  # Put it back if it is deleted. RBAC cannot limit a create by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-lease
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "quorate.objectLabels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-lease}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $served | quote }}
  {{- if not $all }}
  namespace: {{ .Release.Namespace | quote }}
  {{- end }}
  labels:
    {{- include "quorate.objectLabels" . | nindent 4 }}
rules:
  {{- include (print .Chart.Annotations.operator ".rules") . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $served | quote }}
  {{- if not $all }}
  namespace: {{ .Release.Namespace | quote }}
  {{- end }}
  labels:
    {{- include "quorate.objectLabels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $served | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
