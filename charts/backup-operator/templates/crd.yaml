{{- /* A template, because Helm never upgrades crds/. Kept on uninstall: deleting a CRD deletes all its objects. */}}
{{- if .Values.crds.install }}
{{- $crd := .Files.Get "crd.yaml" | required "the chart has no crd.yaml" | fromYaml }}
{{- $keep := dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep")) }}
{{ merge $crd $keep | toYaml }}
{{- end }}
