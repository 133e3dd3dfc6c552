{{- /* The alerts of the chart's alerts.yaml, those that every operator has, and the recording rules behind them. */}}
{{- $settings := .Values.monitoring.alerts }}
{{- $install := printf "%s/%s" .Release.Namespace (include "quorate.install" .) }}
{{- $ours := printf "{install=%q}" $install }}
{{- $serving := print "quorate_serving_since_timestamp_seconds" $ours }}
{{- /* A new holder gets a minute to report on every object. One that keeps crashing never counts. */}}
{{- $settled := printf "time() - %s > 60" $serving }}
{{- /* Without honor_labels, an object's namespace is in exported_namespace. That label is kept too, because the Prometheus
operator's enforcedNamespaceLabel overwrites namespace in all that a rule gives. */}}
{{- $relabelled := `label_replace(%s, "namespace", "$1", "exported_namespace", "(.+)")` }}
{{- $object := "namespace, exported_namespace, name" }}

{{- $alerts := .Files.Get "alerts.yaml" | fromYaml }}
{{- $_ := set $alerts "QuorateOperatorDown" (dict
  "expr" "absent($settled)" "for" "5m" "severity" "critical"
  "summary" (printf "No replica of %s is at work, or none is scraped." $install)) }}
{{- $_ := set $alerts "QuorateReconcileFailing" (dict
  "expr" "quorate_reconcile_failing == 1" "for" "5m" "severity" "warning"
  "summary" (printf "%s cannot work on {{ $labels.namespace }}/{{ $labels.name }}, whose status is out of date." $install)) }}
{{- $_ := set $alerts "QuorateOldOperatorRunning" (dict
  "expr" "max by (namespace, exported_namespace) ($unrecorded)"
  "unrecorded" (print "quorate_old_operator_running" $ours | printf $relabelled) "for" "5m" "severity" "critical"
  "summary" (printf "%s stands by for the lock of coreos/etcd-operator in {{ $labels.namespace }}." $install)) }}
{{- range $name, $override := $settings.overrides }}
{{- if not (hasKey $alerts $name) }}
{{- fail (printf "monitoring.alerts.overrides.%s: this chart's alerts are %s" $name (keys $alerts | sortAlpha | join ", ")) }}
{{- else if and (hasKey $override "threshold") (not (hasKey (get $alerts $name) "threshold")) }}
{{- fail (printf "monitoring.alerts.overrides.%s.threshold: this alert has none" $name) }}
{{- end }}
{{- range $key, $value := $override }}
{{- $_ := set (get $alerts $name) $key $value }}
{{- end }}
{{- end }}

{{- $metrics := list }}
{{- $rules := list }}
{{- range $name, $alert := $alerts }}
{{- if dig "enabled" true $alert }}
{{- $metrics = concat $metrics (regexFindAll "quorate_[a-z_]+" $alert.expr -1) }}
{{- $expr := regexReplaceAll "quorate_[a-z_]+" (trim $alert.expr) (print "install:${0}:last" $ours) }}
{{- $rules = append $rules (dict
  "alert" $name
  "expr" ($expr | replace "$threshold" (toJson $alert.threshold) | replace "$settled" $settled | replace "$unrecorded" (default "" $alert.unrecorded))
  "for" $alert.for
  "labels" (merge (dict "severity" $alert.severity "install" $install) $settings.ruleLabels)
  "annotations" (dict
    "summary" (replace "$labels.namespace" "or $labels.exported_namespace $labels.namespace" $alert.summary)
    "runbook_url" (printf "%s#%s" $settings.runbookUrl (lower $name)))) }}
{{- end }}
{{- end }}

{{- /* Each is the holder's series without the pod's labels, and keeps its last value while no holder reports on the object. */}}
{{- $records := list }}
{{- range $metric := $metrics | uniq | sortAlpha }}
{{- $record := printf "install:%s:last" $metric }}
{{- $present := printf "max by (%s, member, alarm, cluster_id) (%s and on (job, instance) %s)" $object (printf $relabelled $metric) $serving }}
{{- $failing := printf "(%s == 1 and on (job, instance) %s)" (printf $relabelled "quorate_reconcile_failing") $serving }}
{{- $kept := printf "(%[1]s%[2]s unless on () %[3]s or %[1]s%[2]s and on (%[5]s) %[4]s)" $record $ours $settled $failing $object }}
{{- $records = append $records (dict
  "record" $record "expr" (printf "%s\nor on (%s)\n%s" $present $object $kept) "labels" (dict "install" $install)) }}
{{- end }}

{{- if $settings.enabled }}
{{- /* One group, so that each alert sees the records of its own evaluation. */}}
{{- $file := dict "groups" (list (dict "name" $install "rules" (concat $records $rules))) | toYaml }}
apiVersion: {{ eq $settings.kind "ConfigMap" | ternary "v1" "monitoring.coreos.com/v1" }}
kind: {{ $settings.kind }}
metadata:
  {{- include "quorate.extra" (list . "alerts" $settings.labels) | nindent 2 }}
{{- if eq $settings.kind "ConfigMap" }}
data:
  {{ include "quorate.install" . }}.yaml: |
    {{- $file | nindent 4 }}
{{- else }}
spec:
  {{- $file | nindent 2 }}
{{- end }}
{{- end }}
