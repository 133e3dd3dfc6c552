# For promtool, through `e2e/run alerts`. A value stands for a minute. Each check lists all the alerts that fire.
rule_files: [backup-operator.rules.yaml]
tests:
  - name: an overdue backup fires without a break through a handover, and clears with the next backup
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-backup-operator"}
        values: 0x69 stale
      - series: quorate_backup_due_timestamp_seconds{namespace="ns", name="db", instance="a"}
        values: 0x69 stale
      - series: quorate_serving_since_timestamp_seconds{instance="b", install="ops/quorate-backup-operator"}
        values: _x72 4320x20
      - series: quorate_backup_due_timestamp_seconds{namespace="ns", name="db", instance="b"}
        values: _x73 0 0 9000x10
    promql_expr_test:
      - expr: &firing count by (alertname, name) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples: []
      - expr: *firing
        eval_time: 67m
        exp_samples:
          - {labels: '{alertname="QuorateBackupOverdue", name="db"}', value: 1}
      - expr: *firing
        eval_time: 71m
        exp_samples:
          - {labels: '{alertname="QuorateBackupOverdue", name="db"}', value: 1}
      - expr: *firing
        eval_time: 72m
        exp_samples:
          - {labels: '{alertname="QuorateBackupOverdue", name="db"}', value: 1}
      - expr: *firing
        eval_time: 74m
        exp_samples:
          - {labels: '{alertname="QuorateBackupOverdue", name="db"}', value: 1}
      - {expr: *firing, eval_time: 75m, exp_samples: []}

  - name: a backup falls overdue while no operator runs
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-backup-operator"}
        values: 0x5 stale
      - series: quorate_backup_due_timestamp_seconds{namespace="ns", name="db", instance="a"}
        values: 600x5 stale
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="QuorateOperatorDown"}', value: 1}
      - expr: *firing
        eval_time: 80m
        exp_samples:
          - {labels: '{alertname="QuorateOperatorDown"}', value: 1}
          - {labels: '{alertname="QuorateBackupOverdue", name="db"}', value: 1}

  - name: one that the new holder cannot read stays overdue
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-backup-operator"}
        values: 0x69 stale
      - series: quorate_backup_due_timestamp_seconds{namespace="ns", name="db", instance="a"}
        values: 0x69 stale
      - series: quorate_serving_since_timestamp_seconds{instance="b", install="ops/quorate-backup-operator"}
        values: _x72 4320x20
      - series: quorate_reconcile_failing{namespace="ns", name="db", instance="b"}
        values: _x72 1x20
    promql_expr_test:
      - expr: *firing
        eval_time: 85m
        exp_samples:
          - {labels: '{alertname="QuorateBackupOverdue", name="db"}', value: 1}
          - {labels: '{alertname="QuorateReconcileFailing", name="db"}', value: 1}

  - name: one that was deleted meanwhile is let go once the new holder has settled
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-backup-operator"}
        values: 0x11 stale
      - series: quorate_backup_failing{namespace="ns", name="db", instance="a"}
        values: 1x11 stale
      - series: quorate_serving_since_timestamp_seconds{instance="b", install="ops/quorate-backup-operator"}
        values: _x13 780x10
    promql_expr_test:
      - expr: *firing
        eval_time: 14m
        exp_samples:
          - {labels: '{alertname="QuorateBackupFailing", name="db"}', value: 1}
      - {expr: *firing, eval_time: 15m, exp_samples: []}

  - name: a failure that a retry mends is no trouble, and lost data is more than a warning
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-backup-operator"}
        values: 0x120
      - series: quorate_backup_failing{namespace="ns", name="once", instance="a"}
        values: 0 1 1 0x20
      - series: quorate_backup_degraded{namespace="ns", name="pruning", instance="a"}
        values: 1x20
      - series: quorate_backup_degraded{namespace="ns", name="emptied", instance="a"}
        values: 1x20
      - series: quorate_backup_revision_went_back{namespace="ns", name="emptied", instance="a"}
        values: 1x20
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="QuorateBackupRevisionWentBack", name="emptied"}', value: 1}
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="QuorateBackupRevisionWentBack", name="emptied"}', value: 1}
          - {labels: '{alertname="QuorateBackupDegraded", name="pruning"}', value: 1}

  - name: a change log that lags, or has broken off
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-backup-operator"}
        values: 0x120
      - series: quorate_backup_log_lag_seconds{namespace="ns", name="slow", instance="a"}
        values: 0+60x10 0x5
      - series: quorate_backup_log_following{namespace="ns", name="slow", instance="a"}
        values: 1x20
      - series: quorate_backup_log_following{namespace="ns", name="broken", instance="a"}
        values: 0x10 1x5
      - series: quorate_backup_log_lag_seconds{namespace="ns", name="busy", instance="a"}
        values: 5x20
      - series: quorate_backup_log_following{namespace="ns", name="busy", instance="a"}
        values: 1x20
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="QuorateChangeLogBehind", name="slow"}', value: 1}
          - {labels: '{alertname="QuorateChangeLogBehind", name="broken"}', value: 1}
      - {expr: *firing, eval_time: 11m, exp_samples: []}

  - name: a short suspension is no trouble, and a forgotten one is
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-backup-operator"}
        values: 0x120
      - series: quorate_backup_suspended{namespace="ns", name="short", instance="a"}
        values: 1x30 0x60
      - series: quorate_backup_suspended{namespace="ns", name="forgotten", instance="a"}
        values: 1x90
    promql_expr_test:
      - {expr: *firing, eval_time: 59m, exp_samples: []}
      - expr: *firing
        eval_time: 62m
        exp_samples:
          - {labels: '{alertname="QuorateBackupSuspended", name="forgotten"}', value: 1}

  - name: the old operator's lock in one namespace, while the others are served
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-backup-operator"}
        values: 0x120
      - series: quorate_old_operator_running{namespace="old", instance="a", install="ops/quorate-backup-operator"}
        values: 1x9 stale
      - series: quorate_old_operator_running{namespace="old", instance="b", install="other/quorate-backup-operator"}
        values: 1x20
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="QuorateOldOperatorRunning"}', value: 1}
      - {expr: *firing, eval_time: 11m, exp_samples: []}

  - name: without honor_labels, objects of one name stay apart, and alerts name their own namespaces
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{namespace="ops", instance="a", install="ops/quorate-backup-operator"}
        values: 0x30
      - series: quorate_backup_failing{namespace="ops", exported_namespace="shop", name="db", instance="a"}
        values: 1x5 stale
      - series: quorate_reconcile_failing{namespace="ops", exported_namespace="shop", name="db", instance="a"}
        values: 0x4 1x25
      - series: quorate_backup_failing{namespace="ops", exported_namespace="mail", name="db", instance="a"}
        values: 0x30
      - series: quorate_old_operator_running{namespace="ops", exported_namespace="old", instance="a", install="ops/quorate-backup-operator"}
        values: 1x30
    promql_expr_test:
      - expr: count by (alertname, namespace) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="QuorateBackupFailing", namespace="shop"}', value: 1}
          - {labels: '{alertname="QuorateReconcileFailing", namespace="shop"}', value: 1}
          - {labels: '{alertname="QuorateOldOperatorRunning", namespace="old"}', value: 1}
    alert_rule_test:
      - alertname: QuorateBackupFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {namespace: shop, exported_namespace: shop, name: db, severity: warning, install: ops/quorate-backup-operator}
            exp_annotations:
              summary: EtcdBackup shop/db keeps failing.
              runbook_url: docs/troubleshooting.md#quoratebackupfailing
