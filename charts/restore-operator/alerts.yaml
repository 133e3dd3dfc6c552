# templates/alerts.yaml makes rules of these. It uses a recorded series, which survives a lease handover, for each
# metric. docs/troubleshooting.md has an entry for each alert, and e2e/alerts has the tests.
QuorateRestoreFailed:
  expr: quorate_restore_failed == 1
  for: 1m
  severity: critical
  summary: "EtcdRestore {{ $labels.namespace }}/{{ $labels.name }} has failed."
QuorateRestoreStuck:
  expr: quorate_restore_in_progress == 1
  for: 30m
  severity: warning
  summary: "EtcdRestore {{ $labels.namespace }}/{{ $labels.name }} does not end."
QuorateDrillFailed:
  expr: quorate_drill_failed == 1
  for: 15m
  severity: warning
  summary: "The drill {{ $labels.namespace }}/{{ $labels.name }} cannot restore its backup."
QuorateDrillOverdue:
  expr: time() - quorate_drill_due_timestamp_seconds > $threshold unless quorate_drill_failed == 1
  threshold: 3600
  for: 5m
  severity: warning
  summary: "The drill {{ $labels.namespace }}/{{ $labels.name }} is overdue."
