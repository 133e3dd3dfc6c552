{{- /* A template, because Helm never upgrades crds/. Kept on uninstall: deleting a CRD deletes all its objects. */}}
{{- if .Values.crds.install }}
{{- $crd := .Files.Get "crd.yaml" | required "the chart has no crd.yaml" | fromYaml }}
{{- $keep := dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep")) }}
{{- /* Set on a CRD that coreos/etcd-operator made, and an apply that does not name it leaves it set. */}}
{{- if dig "spec" "preserveUnknownFields" false (lookup $crd.apiVersion $crd.kind "" $crd.metadata.name) }}
{{- $_ := set $crd.spec "preserveUnknownFields" false }}
{{- end }}
{{ merge $crd $keep | toYaml }}
{{- end }}
