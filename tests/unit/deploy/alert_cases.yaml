rule_files: [../../../deploy/helm/trimtab/files/alerts.yaml]
tests:
  - name: a healthy installation with a standby fires no alert
    interval: 1m
    input_series:
      - {series: 'trimtab_ready{instance="a"}', values: 1x60}
      - {series: 'trimtab_view_fresh{instance="a"}', values: 1x60}
      - {series: 'trimtab_leader{instance="a", component="evictor"}', values: 1x60}
      - {series: 'trimtab_leader{instance="b", component="evictor"}', values: 0x60}
      - {series: 'trimtab_samples_total{instance="a"}', values: 0+100x60}
      - {series: 'trimtab_samples_total{instance="b"}', values: 0x60}
      - {series: 'trimtab_lag_records{instance="a", topic="objects"}', values: 90000x5 3x55}
      - {series: 'trimtab_store_failures_total{instance="a"}', values: 0x40 1x20}
      - {series: 'trimtab_predictions_total{instance="a", outcome="verified"}', values: 0+5x60}
      - {series: 'trimtab_predictions_total{instance="a", outcome="missed"}', values: 0x30 4x30}
    promql_expr_test:
      - {expr: 'count(max_over_time(ALERTS{alertstate="firing"}[1h]))', eval_time: 60m, exp_samples: []}
  - name: each fault fires its alert
    interval: 1m
    input_series:
      - {series: 'trimtab_ready{instance="a"}', values: 0x400}
      - {series: 'trimtab_view_fresh{instance="a"}', values: 0x400}
      - {series: 'trimtab_leader{instance="a", component="evictor"}', values: 0x400}
      - {series: 'trimtab_samples_total{instance="a"}', values: 7x400}
      - {series: 'trimtab_lag_records{instance="a", topic="objects"}', values: 5000x400}
      - {series: 'trimtab_store_failures_total{instance="a"}', values: 0+1x400}
      - {series: 'trimtab_publish_failures_total{instance="a"}', values: 0+1x400}
      - {series: 'trimtab_dead_letters_total{instance="a", topic="metrics"}', values: 0+1x400}
      - {series: 'trimtab_predictions_total{instance="a", outcome="verified"}', values: 0+5x400}
      - {series: 'trimtab_predictions_total{instance="a", outcome="missed"}', values: 0+1x400}
      - {series: 'trimtab_violations{instance="a", topology="zone", constraint="hard"}', values: 1x400}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 400m
        exp_samples: [{labels: "{}", value: 10}]
  - name: absent metrics fire TrimtabAbsent
    interval: 1m
    promql_expr_test:
      - expr: count(ALERTS{alertname="TrimtabAbsent", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: "{}", value: 1}]
  - name: each harm fires its alert
    interval: 1m
    input_series:
      - {series: 'trimtab_failing_pods{instance="a", cause="oom-kill"}', values: 0x38 1x2}
      - {series: 'trimtab_failing_pods{instance="a", cause="crash-loop"}', values: 0x30 1 0 1 1 0 1 1 0 1 0}
      - {series: 'trimtab_size_refused_workloads{instance="a"}', values: 0x38 1x2}
      - {series: 'trimtab_rollbacks{instance="a", kind="canary"}', values: 2x30 3x10}
      - {series: 'trimtab_webhook_unreachable{instance="a"}', values: 0x30 1x10}
      - {series: 'trimtab_breaker_open{instance="a"}', values: 0x30 1x10}
      - {series: 'trimtab_store_conflicts_total{instance="a"}', values: 0+1x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing", alertname!="TrimtabAbsent"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="TrimtabOomKillAfterResize"}', value: 1}
          - {labels: '{alertname="TrimtabCrashLoopAfterResize"}', value: 1}
          - {labels: '{alertname="TrimtabSizedPodsRefused"}', value: 1}
          - {labels: '{alertname="TrimtabRolledBack"}', value: 1}
          - {labels: '{alertname="TrimtabWebhookUnreachable"}', value: 1}
          - {labels: '{alertname="TrimtabBreakerOpen"}', value: 1}
          - {labels: '{alertname="TrimtabSecondWriter"}', value: 1}
  - name: a missing admission service fires TrimtabWebhookUnreachable
    interval: 1m
    input_series:
      - {series: 'trimtab_blocked_workloads{instance="a", code="no-admission"}', values: 1x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing", alertname!="TrimtabAbsent"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="TrimtabWebhookUnreachable"}', value: 1}
  - name: brief faults and old rollbacks fire no alert
    interval: 1m
    input_series:
      - {series: 'trimtab_failing_pods{instance="a", cause="crash-loop"}', values: 0x35 1 0x4}
      - {series: 'trimtab_rollbacks{instance="a", kind="canary"}', values: 2x20}
      - {series: 'trimtab_rollbacks{instance="b", kind="canary"}', values: _x21 2x19}
      - {series: 'trimtab_breaker_open{instance="a"}', values: 0x37 1x2}
      - {series: 'trimtab_store_conflicts_total{instance="a"}', values: 0x20 2x20}
      - {series: 'trimtab_paused{instance="a", scope="cluster"}', values: 1x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing", alertname!="TrimtabAbsent"})
        eval_time: 40m
        exp_samples: []
  - name: a day's pause fires its alert across a restart
    interval: 5m
    input_series:
      - {series: 'trimtab_paused{instance="a", scope="cluster"}', values: 1x200}
      - {series: 'trimtab_paused{instance="b", scope="cluster"}', values: _x203 1x100}
      - {series: 'trimtab_paused{instance="b", scope="namespace"}', values: 1x100 0 1x200}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing", alertname!="TrimtabAbsent"})
        eval_time: 1500m
        exp_samples:
          - {labels: '{alertname="TrimtabPauseForgotten"}', value: 1}
