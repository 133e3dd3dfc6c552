# templates/alerts.yaml makes rules of these. It uses a recorded series, which survives a lease handover, for each
# metric. docs/troubleshooting.md has an entry for each alert, and e2e/alerts has the tests.
QuorateBackupOverdue:
  expr: time() - quorate_backup_due_timestamp_seconds > $threshold
  threshold: 3600
  for: 5m
  severity: critical
  summary: "EtcdBackup {{ $labels.namespace }}/{{ $labels.name }} is overdue."
QuorateBackupFailing:
  expr: quorate_backup_failing == 1
  for: 10m
  severity: warning
  summary: "EtcdBackup {{ $labels.namespace }}/{{ $labels.name }} keeps failing."
QuorateBackupRevisionWentBack:
  expr: quorate_backup_revision_went_back == 1
  for: 1m
  severity: critical
  summary: "The cluster behind EtcdBackup {{ $labels.namespace }}/{{ $labels.name }} may have lost its data."
QuorateBackupDegraded:
  expr: quorate_backup_degraded == 1 unless quorate_backup_revision_went_back == 1
  for: 10m
  severity: warning
  summary: "The latest backup of EtcdBackup {{ $labels.namespace }}/{{ $labels.name }} needs a look."
QuorateChangeLogBehind:
  expr: quorate_backup_log_lag_seconds > $threshold or quorate_backup_log_following == 0
  threshold: 60
  for: 5m
  severity: warning
  summary: "The change log of EtcdBackup {{ $labels.namespace }}/{{ $labels.name }} is behind etcd."
QuorateBackupSuspended:
  expr: quorate_backup_suspended == 1
  for: 1h
  severity: warning
  summary: "EtcdBackup {{ $labels.namespace }}/{{ $labels.name }} is suspended, and backs up nothing."
