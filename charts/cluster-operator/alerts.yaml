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
# These three read the members' own metrics. quorate_cluster_info keeps them to the clusters of this install.
QuorateMemberDiskSlow:
  expr: |
    label_replace(
      histogram_quantile(0.99, sum by (namespace, etcd_cluster, pod, le) (rate(etcd_disk_wal_fsync_duration_seconds_bucket{etcd_cluster!=""}[5m]))),
      "name", "$1", "etcd_cluster", "(.+)"
    ) > $threshold and on (namespace, name) quorate_cluster_info
  # etcd's heartbeat interval.
  threshold: 0.1
  for: 15m
  severity: warning
  summary: "Member {{ $labels.pod }} of etcd cluster {{ $labels.namespace }}/{{ $labels.name }} takes up to {{ $value | humanizeDuration }} to sync its disk."
QuorateMemberPeersSlow:
  expr: |
    label_replace(
      histogram_quantile(0.99, sum by (namespace, etcd_cluster, pod, le) (rate(etcd_network_peer_round_trip_time_seconds_bucket{etcd_cluster!=""}[5m]))),
      "name", "$1", "etcd_cluster", "(.+)"
    ) > $threshold and on (namespace, name) quorate_cluster_info
  threshold: 0.15
  for: 15m
  severity: warning
  summary: "Member {{ $labels.pod }} of etcd cluster {{ $labels.namespace }}/{{ $labels.name }} waits up to {{ $value | humanizeDuration }} for its peers."
QuorateClusterLeaderUnstable:
  expr: |
    label_replace(
      max by (namespace, etcd_cluster) (increase(etcd_server_leader_changes_seen_total{etcd_cluster!=""}[15m])),
      "name", "$1", "etcd_cluster", "(.+)"
    ) > $threshold and on (namespace, name) quorate_cluster_info
  # Above what a rollout causes.
  threshold: 5
  for: 5m
  severity: warning
  summary: "etcd cluster {{ $labels.namespace }}/{{ $labels.name }} has changed its leader {{ $value | printf \"%.0f\" }} times in 15 minutes."
