groups:
  - name: trimtab
    rules:
      - alert: TrimtabAbsent
        expr: absent(trimtab_ready)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No Trimtab process is being scraped.
          description: Check its pods, and that networkPolicy.httpFrom admits Prometheus.
      - alert: TrimtabNotReady
        expr: trimtab_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not ready."
          description: Its /readyz endpoint reports the cause.
      - alert: TrimtabViewStale
        expr: trimtab_view_fresh == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a stale view of the cluster, so decisions are suspended."
          description: Check the watcher's log, the API server and Kafka.
      - alert: TrimtabNoLeader
        expr: max without (instance, pod) (trimtab_leader) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No {{ $labels.component }} holds its Lease.
          description: Its log reports why the Lease cannot be acquired.
      - alert: TrimtabFallingBehind
        expr: trimtab_lag_records > 1000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a consumer lag above 1000 records on topic {{ $labels.topic }}."
          description: Give it more CPU, or add replicas if the service is partitioned.
      - alert: TrimtabNoUsage
        expr: sum without (instance, pod) (increase(trimtab_samples_total[15m])) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No usage samples arrive, so recommendations are becoming stale.
          description: Check that `kubectl top pods` works.
      - alert: TrimtabStoreFailing
        expr: increase(trimtab_store_failures_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot save its state."
          description: The volume is full, or the object store is unreachable. Its log has the cause.
      - alert: TrimtabCannotPublish
        expr: increase(trimtab_publish_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot publish its records, so it takes no action."
          description: Check Kafka and this service's ACLs, or the store in embedded mode.
      - alert: TrimtabDeadLetters
        # A series appears with its first increment, which `increase` alone would miss.
        expr: >-
          increase(trimtab_dead_letters_total[15m]) > 0
          or (trimtab_dead_letters_total > 0 unless trimtab_dead_letters_total offset 15m)
        labels: {severity: info}
        annotations:
          summary: Records on {{ $labels.topic }} were unreadable or lost.
          description: The dead-letters topic contains each record with its error.
      - alert: TrimtabPredictionsMissing
        expr: >-
          sum without (instance, pod, outcome) (increase(trimtab_predictions_total{outcome="missed"}[1h])) >= 3
          and sum without (instance, pod, outcome) (increase(trimtab_predictions_total{outcome="missed"}[1h]))
          / sum without (instance, pod, outcome) (increase(trimtab_predictions_total[1h])) > 0.1
        labels: {severity: warning}
        annotations:
          summary: Over 10% of replacement pods did not have the predicted placement or size.
          description: Those workloads are paused. Their Events, or `trimtab explain`, report the cause.
      - alert: TrimtabSkewPersists
        expr: max without (instance, pod) (trimtab_violations{constraint="hard"}) > 0
        for: 6h
        labels: {severity: info}
        annotations:
          summary: Hard spread constraints on {{ $labels.topology }} have been violated for six hours.
          description: "`trimtab plan` shows the moves that would fix them, or why the moves are blocked."
  - name: trimtab-harm
    rules:
      - alert: TrimtabOomKillAfterResize
        expr: max without (instance, pod) (trimtab_failing_pods{cause="oom-kill"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} pods ran out of memory after Trimtab lowered their size."
          description: The console lists them as at risk. `trimtab restore` returns a workload to its original size.
      - alert: TrimtabCrashLoopAfterResize
        # A crash-looping container leaves CrashLoopBackOff at each restart.
        expr: max without (instance, pod) (max_over_time(trimtab_failing_pods{cause="crash-loop"}[3m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} pods are in a crash loop after Trimtab lowered their size."
          description: The console lists them as at risk. `trimtab restore` returns a workload to its original size.
      - alert: TrimtabSizedPodsRefused
        expr: max without (instance, pod) (trimtab_size_refused_workloads) > 0
        labels: {severity: warning}
        annotations:
          summary: The cluster refused the sized pods of {{ $value }} workloads, which keep their template's size.
          description: "`trimtab explain` quotes the refusal. Set maxAllowed within the admission policy's cap."
      - alert: TrimtabRolledBack
        expr: >-
          max without (instance, pod) (trimtab_rollbacks)
          > min without (instance, pod) (min_over_time(trimtab_rollbacks[30m]))
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.kind }} failed, and was rolled back.
          description: The workload's Events, or `trimtab explain`, report the cause.
      - alert: TrimtabWebhookUnreachable
        expr: >-
          max without (instance, pod) (trimtab_webhook_unreachable) > 0
          or max without (instance, pod, code) (trimtab_blocked_workloads{code="no-admission"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The webhook is not being called, so new pods are not sized or steered.
          description: Check that admission runs, its certificate, and the network path from the API server.
      - alert: TrimtabBreakerOpen
        expr: max without (instance, pod) (trimtab_breaker_open) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The circuit breaker is open, since many nodes are not Ready or many evictions failed.
          description: The console's overview reports which.
      - alert: TrimtabPauseForgotten
        # `for` would start again whenever Trimtab's pod restarts.
        expr: >-
          min without (instance, pod) (min_over_time(trimtab_paused[1d])) > 0
          and max without (instance, pod) (trimtab_paused) > 0
          and max without (instance, pod) (max_over_time(trimtab_paused[1h] offset 1d)) > 0
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.scope }} has been paused for a day, so not even its OOM kills are fixed.
          description: Remove the annotation trimtab.io/paused, or use trimtab.io/exempt for a lasting exception.
      - alert: TrimtabSecondWriter
        # A rolling update or a rebalance causes one conflict, and a second writer causes one at every snapshot.
        expr: sum without (instance, pod) (increase(trimtab_store_conflicts_total[30m])) > 4
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Another process keeps writing to the same store.
          description: Stop the other installation, or give it its own --store or --cluster.
