# For promtool, through `e2e/run alerts`. A value stands for a minute. Each check lists all the alerts that fire.
rule_files: [cluster-operator.rules.yaml]
tests:
  - name: an outage pages once, by its cause, and a new cluster does not
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-cluster-operator"}
        values: 0x120
      - series: quorate_cluster_has_quorum{namespace="ns", name="lost", instance="a"}
        values: 1x4 0x5 1x10
      - series: quorate_cluster_available{namespace="ns", name="lost", instance="a"}
        values: 1x4 0x5 1x10
      - series: quorate_cluster_alarm{namespace="ns", name="full", instance="a", alarm="NOSPACE"}
        values: 0x4 1x5 0x10
      - series: quorate_cluster_alarm{namespace="ns", name="full", instance="a", alarm="CORRUPT"}
        values: 0x20
      - series: quorate_cluster_available{namespace="ns", name="full", instance="a"}
        values: 1x4 0x5 1x10
      - series: quorate_cluster_available{namespace="ns", name="cut-off", instance="a"}
        values: 1x4 0x5 1x10
      - series: quorate_cluster_has_quorum{namespace="ns", name="new", instance="a"}
        values: 0x20
      - series: quorate_cluster_available{namespace="ns", name="new", instance="a"}
        values: 0x20
      - series: quorate_cluster_creating{namespace="ns", name="new", instance="a"}
        values: 1x20
    promql_expr_test:
      - expr: &firing count by (alertname, name) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="QuorateClusterQuorumLost", name="lost"}', value: 1}
          - {labels: '{alertname="QuorateClusterAlarm", name="full"}', value: 1}
          - {labels: '{alertname="QuorateClusterUnavailable", name="cut-off"}', value: 1}
      - {expr: *firing, eval_time: 11m, exp_samples: []}
    alert_rule_test:
      - eval_time: 8m
        alertname: QuorateClusterQuorumLost
        exp_alerts:
          - exp_labels: {namespace: ns, name: lost, severity: critical, install: ops/quorate-cluster-operator}
            exp_annotations:
              summary: etcd cluster ns/lost has no quorum.
              runbook_url: docs/troubleshooting.md#quorateclusterquorumlost

  - name: a rollout is no trouble, a member that stays down is, and so is a spec that is never reached
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-cluster-operator"}
        values: 0x120
      - series: quorate_cluster_healthy_voters{namespace="ns", name="down", instance="a"}
        values: 2x40
      - series: quorate_cluster_desired_members{namespace="ns", name="down", instance="a"}
        values: 3x40
      - series: quorate_cluster_healthy_voters{namespace="ns", name="rolling", instance="a"}
        values: 3 2 2 3 2 2 3 2 2 3x31
      - series: quorate_cluster_desired_members{namespace="ns", name="rolling", instance="a"}
        values: 3x40
      - series: quorate_cluster_ready{namespace="ns", name="stuck", instance="a"}
        values: 0x40
      - series: quorate_cluster_ready{namespace="ns", name="paused", instance="a"}
        values: 0x40
      - series: quorate_cluster_paused{namespace="ns", name="paused", instance="a"}
        values: 1x40
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="QuorateClusterDegraded", name="down"}', value: 1}
      - expr: *firing
        eval_time: 31m
        exp_samples:
          - {labels: '{alertname="QuorateClusterDegraded", name="down"}', value: 1}
          - {labels: '{alertname="QuorateClusterNotReady", name="stuck"}', value: 1}

  - name: the fullest member counts, against its own quota
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-cluster-operator"}
        values: 0x120
      - series: quorate_member_db_size_bytes{namespace="ns", name="db", instance="a", member="a"}
        values: 90x14 50x5
      - series: quorate_member_quota_bytes{namespace="ns", name="db", instance="a", member="a"}
        values: 100x20
      - series: quorate_member_db_size_bytes{namespace="ns", name="db", instance="a", member="b"}
        values: 120x20
      - series: quorate_member_quota_bytes{namespace="ns", name="db", instance="a", member="b"}
        values: 200x20
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="QuorateClusterNearQuota", name="db"}', value: 1}
      - {expr: *firing, eval_time: 16m, exp_samples: []}

  - name: a short-lived certificate is expiring only once its renewal is late
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-cluster-operator"}
        values: 0x120
      - series: quorate_cluster_certificate_expiry_timestamp_seconds{namespace="ns", name="soon", instance="a"}
        values: 1000000x60
      - series: quorate_cluster_certificate_expiry_timestamp_seconds{namespace="ns", name="later", instance="a"}
        values: 2000000x60
      - series: quorate_cluster_certificate_expiry_timestamp_seconds{namespace="ns", name="short", instance="a"}
        values: 3600x60
      - series: quorate_cluster_certificate_lifetime_seconds{namespace="ns", name="short", instance="a"}
        values: 3600x60
    promql_expr_test:
      - expr: *firing
        eval_time: 45m
        exp_samples:
          - {labels: '{alertname="QuorateCertificateExpiring", name="soon"}', value: 1}
      - expr: *firing
        eval_time: 52m
        exp_samples:
          - {labels: '{alertname="QuorateCertificateExpiring", name="soon"}', value: 1}
          - {labels: '{alertname="QuorateCertificateExpiring", name="short"}', value: 1}

  - name: a cluster that is deleted in its outage pages nobody, and nor does another install's
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-cluster-operator"}
        values: 0x120
      - series: quorate_cluster_has_quorum{namespace="ns", name="deleted", instance="a"}
        values: 1x4 0 stale
      - series: quorate_serving_since_timestamp_seconds{instance="b", install="other/quorate-cluster-operator"}
        values: 0x20
      - series: quorate_cluster_has_quorum{namespace="ns", name="theirs", instance="b"}
        values: 0x20
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: []}
      - {expr: *firing, eval_time: 9m, exp_samples: []}

  - name: reconciles that keep failing
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-cluster-operator"}
        values: 0x120
      - series: quorate_reconcile_failing{namespace="ns", name="db", instance="a"}
        values: 1x9 0x5
      - series: quorate_reconcile_failing{namespace="ns", name="once", instance="a"}
        values: 0 1 0x10
    promql_expr_test:
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="QuorateReconcileFailing", name="db"}', value: 1}
      - {expr: *firing, eval_time: 10m, exp_samples: []}

  - name: an operator that keeps crashing is down
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-cluster-operator"}
        values: 0+60x20
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="QuorateOperatorDown"}', value: 1}

  - name: a cluster that no schedule has a backup of, also through a handover of the backup operator
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-cluster-operator"}
        values: 0x120
      - series: quorate_cluster_info{namespace="ns", name="covered", instance="a", cluster_id="c1"}
        values: 1x120
      - series: quorate_backup_source{namespace="elsewhere", name="hourly-c1", instance="b", cluster_id="c1"}
        values: 1x20 stale
      - series: quorate_backup_source{namespace="elsewhere", name="hourly-c1", instance="c", cluster_id="c1"}
        values: _x23 1x100
      - series: quorate_cluster_info{namespace="ns", name="bare", instance="a", cluster_id="c2"}
        values: 1x120
      - series: quorate_backup_source{namespace="elsewhere", name="hourly-c2", instance="c", cluster_id="c2"}
        values: _x70 1x50
    promql_expr_test:
      - {expr: *firing, eval_time: 59m, exp_samples: []}
      - expr: *firing
        eval_time: 62m
        exp_samples:
          - {labels: '{alertname="QuorateClusterNotBackedUp", name="bare"}', value: 1}
      - {expr: *firing, eval_time: 90m, exp_samples: []}

  - name: a cluster that stays paused
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-cluster-operator"}
        values: 0x120
      - series: quorate_cluster_paused{namespace="ns", name="db", instance="a"}
        values: 1x70 0x5
    promql_expr_test:
      - {expr: *firing, eval_time: 59m, exp_samples: []}
      - expr: *firing
        eval_time: 62m
        exp_samples:
          - {labels: '{alertname="QuorateClusterPaused", name="db"}', value: 1}
      - {expr: *firing, eval_time: 72m, exp_samples: []}

  - name: a cluster that is open, on one node, or too large for its volumes
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-cluster-operator"}
        values: 0x120
      - series: quorate_cluster_protected{namespace="ns", name="open", instance="a"}
        values: 0x40
      - series: quorate_cluster_protected{namespace="ns", name="closed", instance="a"}
        values: 1x40
      - series: quorate_cluster_spread{namespace="ns", name="packed", instance="a"}
        values: 0x40
      - series: quorate_cluster_desired_members{namespace="ns", name="packed", instance="a"}
        values: 3x40
      - series: quorate_cluster_spread{namespace="ns", name="single", instance="a"}
        values: 0x40
      - series: quorate_cluster_desired_members{namespace="ns", name="single", instance="a"}
        values: 1x40
      - series: quorate_cluster_quota_fits{namespace="ns", name="small", instance="a"}
        values: 0x40
    promql_expr_test:
      - {expr: *firing, eval_time: 29m, exp_samples: []}
      - expr: *firing
        eval_time: 32m
        exp_samples:
          - {labels: '{alertname="QuorateClusterUnprotected", name="open"}', value: 1}
          - {labels: '{alertname="QuorateClusterNotSpread", name="packed"}', value: 1}
          - {labels: '{alertname="QuorateClusterQuotaDoesNotFit", name="small"}', value: 1}

  - name: a status that cannot be written
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-cluster-operator"}
        values: 0x120
      - series: quorate_cluster_status_current{namespace="ns", name="db", instance="a"}
        values: 0x9 1x5
      - series: quorate_cluster_status_current{namespace="ns", name="once", instance="a"}
        values: 1 0 1x12
    promql_expr_test:
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="QuorateClusterStatusOutOfDate", name="db"}', value: 1}
      - {expr: *firing, eval_time: 11m, exp_samples: []}

  - name: a slow disk or peer names its member, unless it is brief or the cluster is another install's
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-cluster-operator"}
        values: 0x120
      - series: quorate_cluster_info{namespace="ns", name="db", instance="a", cluster_id="1"}
        values: 1x50
      - series: etcd_disk_wal_fsync_duration_seconds_bucket{namespace="ns", etcd_cluster="db", pod="db-disk", le="0.008"}
        values: 0x25 100+100x24
      - series: etcd_disk_wal_fsync_duration_seconds_bucket{namespace="ns", etcd_cluster="db", pod="db-disk", le="0.512"}
        values: 0+100x50
      - series: etcd_disk_wal_fsync_duration_seconds_bucket{namespace="ns", etcd_cluster="db", pod="db-disk", le="+Inf"}
        values: 0+100x50
      - series: etcd_disk_wal_fsync_duration_seconds_bucket{namespace="ns", etcd_cluster="db", pod="db-brief", le="0.008"}
        values: 0x5 100+100x44
      - series: etcd_disk_wal_fsync_duration_seconds_bucket{namespace="ns", etcd_cluster="db", pod="db-brief", le="0.512"}
        values: 0+100x50
      - series: etcd_disk_wal_fsync_duration_seconds_bucket{namespace="ns", etcd_cluster="db", pod="db-brief", le="+Inf"}
        values: 0+100x50
      - series: etcd_disk_wal_fsync_duration_seconds_bucket{namespace="ns", etcd_cluster="other", pod="other-disk", le="0.008"}
        values: 0x50
      - series: etcd_disk_wal_fsync_duration_seconds_bucket{namespace="ns", etcd_cluster="other", pod="other-disk", le="0.512"}
        values: 0+100x50
      - series: etcd_disk_wal_fsync_duration_seconds_bucket{namespace="ns", etcd_cluster="other", pod="other-disk", le="+Inf"}
        values: 0+100x50
      - series: etcd_network_peer_round_trip_time_seconds_bucket{namespace="ns", etcd_cluster="db", pod="db-far", To="1", le="0.008"}
        values: 0x25 100+100x24
      - series: etcd_network_peer_round_trip_time_seconds_bucket{namespace="ns", etcd_cluster="db", pod="db-far", To="1", le="0.512"}
        values: 0+100x50
      - series: etcd_network_peer_round_trip_time_seconds_bucket{namespace="ns", etcd_cluster="db", pod="db-far", To="1", le="+Inf"}
        values: 0+100x50
      - series: etcd_network_peer_round_trip_time_seconds_bucket{namespace="ns", etcd_cluster="db", pod="db-near", To="2", le="0.008"}
        values: 0+100x50
      - series: etcd_network_peer_round_trip_time_seconds_bucket{namespace="ns", etcd_cluster="db", pod="db-near", To="2", le="0.512"}
        values: 0+100x50
      - series: etcd_network_peer_round_trip_time_seconds_bucket{namespace="ns", etcd_cluster="db", pod="db-near", To="2", le="+Inf"}
        values: 0+100x50
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - expr: count by (alertname, name, pod) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="QuorateMemberDiskSlow", name="db", pod="db-disk"}', value: 1}
          - {labels: '{alertname="QuorateMemberPeersSlow", name="db", pod="db-far"}', value: 1}
      - {expr: *firing, eval_time: 35m, exp_samples: []}

  - name: a rollout's changes of leader are no trouble, and one each minute is
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-cluster-operator"}
        values: 0x120
      - series: quorate_cluster_info{namespace="ns", name="db", instance="a", cluster_id="1"}
        values: 1x50
      - series: etcd_server_leader_changes_seen_total{namespace="ns", etcd_cluster="db", pod="db-a"}
        values: 7 8 1 2x17 3+1x9 12x20
      - series: etcd_server_leader_changes_seen_total{namespace="ns", etcd_cluster="other", pod="other-a"}
        values: 0+1x50
    promql_expr_test:
      - {expr: *firing, eval_time: 12m, exp_samples: []}
      - expr: *firing
        eval_time: 33m
        exp_samples:
          - {labels: '{alertname="QuorateClusterLeaderUnstable", name="db"}', value: 1}
      - {expr: *firing, eval_time: 45m, exp_samples: []}
    alert_rule_test:
      - eval_time: 33m
        alertname: QuorateClusterLeaderUnstable
        exp_alerts:
          - exp_labels: {namespace: ns, name: db, etcd_cluster: db, severity: warning, install: ops/quorate-cluster-operator}
            exp_annotations:
              summary: etcd cluster ns/db has changed its leader 10 times in 15 minutes.
              runbook_url: docs/troubleshooting.md#quorateclusterleaderunstable
