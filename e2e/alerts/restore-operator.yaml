# For promtool, through `e2e/run alerts`. A value stands for a minute. Each check lists all the alerts that fire.
rule_files: [restore-operator.rules.yaml]
tests:
  - name: a restore that fails or does not end
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-restore-operator"}
        values: 0x120
      - series: quorate_restore_failed{namespace="ns", name="refused", instance="a"}
        values: 0x4 1x40
      - series: quorate_restore_in_progress{namespace="ns", name="waiting", instance="a"}
        values: 1x40
      - series: quorate_restore_in_progress{namespace="ns", name="quick", instance="a"}
        values: 1x10 0x30
    promql_expr_test:
      - expr: &firing count by (alertname, name) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 31m
        exp_samples:
          - {labels: '{alertname="QuorateRestoreFailed", name="refused"}', value: 1}
          - {labels: '{alertname="QuorateRestoreStuck", name="waiting"}', value: 1}

  - name: a drill that fails, or never runs
    interval: 1m
    input_series:
      - series: quorate_serving_since_timestamp_seconds{instance="a", install="ops/quorate-restore-operator"}
        values: 0x120
      - series: quorate_drill_failed{namespace="ns", name="failing", instance="a"}
        values: 1x80 0x5
      - series: quorate_drill_due_timestamp_seconds{namespace="ns", name="failing", instance="a"}
        values: 0x80 9000x5
      - series: quorate_drill_failed{namespace="ns", name="hung", instance="a"}
        values: 0x90
      - series: quorate_drill_due_timestamp_seconds{namespace="ns", name="hung", instance="a"}
        values: 0x90
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="QuorateDrillFailed", name="failing"}', value: 1}
          - {labels: '{alertname="QuorateDrillOverdue", name="hung"}', value: 1}
      - expr: *firing
        eval_time: 82m
        exp_samples:
          - {labels: '{alertname="QuorateDrillOverdue", name="hung"}', value: 1}
