# templates/alerts.yaml makes rules of these. It uses a recorded series, which survives a lease handover, for each
# metric. docs/troubleshooting.md has an entry for each alert, and e2e/alerts has the tests.
QuorateClusterQuorumLost:
  expr: quorate_cluster_has_quorum == 0 unless quorate_cluster_creating == 1
  for: 1m
  severity: critical
  summary: "etcd cluster {{ $labels.namespace }}/{{ $labels.name }} has no quorum."
QuorateClusterAlarm:
  expr: quorate_cluster_alarm == 1
  for: 2m
  severity: critical
  summary: "etcd cluster {{ $labels.namespace }}/{{ $labels.name }} refuses writes under the alarm {{ $labels.alarm }}."
QuorateClusterUnavailable:
  expr: |
    quorate_cluster_available == 0
    unless quorate_cluster_creating == 1
    unless quorate_cluster_has_quorum == 0
    unless ignoring (alarm) quorate_cluster_alarm == 1
  for: 2m
  severity: critical
  summary: "etcd cluster {{ $labels.namespace }}/{{ $labels.name }} does not serve its clients, or cannot be asked."
QuorateClusterDegraded:
  expr: quorate_cluster_healthy_voters > 0 < quorate_cluster_desired_members
  for: 5m
  severity: warning
  summary: "etcd cluster {{ $labels.namespace }}/{{ $labels.name }} has fewer healthy voters than its size: {{ $value }}."
QuorateClusterNotReady:
  expr: quorate_cluster_ready == 0 unless quorate_cluster_paused == 1
  for: 30m
  severity: warning
  summary: "etcd cluster {{ $labels.namespace }}/{{ $labels.name }} does not reach its spec."
QuorateClusterNearQuota:
  expr: max without (member) (quorate_member_db_size_bytes / quorate_member_quota_bytes) > $threshold
  threshold: 0.85
  for: 10m
  severity: warning
  summary: "etcd cluster {{ $labels.namespace }}/{{ $labels.name }} is at {{ $value | humanizePercentage }} of its quota."
QuorateCertificateExpiring:
  # A short-lived certificate is renewed with a third of its life left.
  expr: |
    quorate_cluster_certificate_expiry_timestamp_seconds - time() < $threshold
    unless quorate_cluster_certificate_expiry_timestamp_seconds - time() > quorate_cluster_certificate_lifetime_seconds / 4
  threshold: 1209600
  for: 5m
  severity: warning
  summary: "A certificate of etcd cluster {{ $labels.namespace }}/{{ $labels.name }} has {{ $value | humanizeDuration }} left."
QuorateClusterNotBackedUp:
  # By etcd's ID, since a schedule may name endpoints, or be in another namespace.
  expr: quorate_cluster_info unless on (cluster_id) $unrecorded
  # The metric comes from the backup operator, which may not be installed.
  unrecorded: last_over_time(quorate_backup_source[5m])
  for: 1h
  severity: warning
  summary: "No schedule has a backup of etcd cluster {{ $labels.namespace }}/{{ $labels.name }}."
QuorateClusterPaused:
  expr: quorate_cluster_paused == 1
  for: 1h
  severity: warning
  summary: "etcd cluster {{ $labels.namespace }}/{{ $labels.name }} is paused, so nothing repairs it."
QuorateClusterUnprotected:
  expr: quorate_cluster_protected == 0 unless quorate_cluster_creating == 1
  for: 30m
  severity: warning
  summary: "Any pod can read and write etcd cluster {{ $labels.namespace }}/{{ $labels.name }}."
QuorateClusterNotSpread:
  expr: quorate_cluster_spread == 0 and quorate_cluster_desired_members > 1
  for: 30m
  severity: warning
  summary: "etcd cluster {{ $labels.namespace }}/{{ $labels.name }} would lose its quorum with one node or zone."
QuorateClusterQuotaDoesNotFit:
  expr: quorate_cluster_quota_fits == 0
  for: 30m
  severity: warning
  summary: "The volumes of etcd cluster {{ $labels.namespace }}/{{ $labels.name }} can fill before its quota is reached."
QuorateClusterStatusOutOfDate:
  expr: quorate_cluster_status_current == 0
  for: 5m
  severity: critical
  summary: "The status of etcd cluster {{ $labels.namespace }}/{{ $labels.name }} cannot be written, so nothing repairs it."
