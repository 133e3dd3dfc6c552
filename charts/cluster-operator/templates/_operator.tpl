{{- define "cluster-operator.args" -}}
- --probe-period={{ .Values.probePeriod }}
{{- end }}

{{/* The operator checks at its start that it has the permissions of rules.yaml, which is compiled into it. */}}
{{- define "cluster-operator.rules" -}}
{{ .Files.Get "rules.yaml" | trim }}
# Take the user that OpenShift assigns to a namespace. The operator also works without this.
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get]
{{- if ne .Values.watch "namespace" }}
# Tell a dead node from a drained one, when a member's volume is tied to it, and see the nodes' zones.
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list]
# See which nodes the volume of a pod that cannot be scheduled is tied to.
- apiGroups: [""]
  resources: [persistentvolumes]
  verbs: [get]
{{- end }}
{{- end }}

{{- define "cluster-operator.notes" -}}
Then create a cluster, as examples/cluster.yaml does, and follow it:

  kubectl get etcdclusters --all-namespaces --watch

Uninstalling this chart leaves every cluster running.
{{- end }}
