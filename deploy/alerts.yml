# Prometheus alert rules. List this file under rule_files.
groups:
  - name: lumen-etl
    rules:
      - alert: LumenBehindTheTip
        expr: lumenqraph_indexer_lag_ledgers >= 100
        for: 10m
        annotations:
          summary: The follower is {{ $value }} ledgers behind. Check its log and the RPC server.
      - alert: LumenStalled
        # A follower that has stopped no longer sees the tip, so its lag in ledgers stays low.
        expr: lumenqraph_indexer_lag_seconds > 300
        for: 5m
        annotations:
          summary: The newest indexed ledger closed {{ $value | humanizeDuration }} ago. Is the follower running?
      - alert: LumenGapNotFilling
        expr: lumenqraph_gap_ledgers > 0 and delta(lumenqraph_gap_ledgers[30m]) >= 0
        for: 30m
        annotations:
          summary: '{{ $labels.table }} lacks {{ $value }} ledgers. See `lumen-etl status`, then backfill, rebuild or skip.'
      - alert: LumenPluginFailing
        expr: increase(lumenqraph_table_failures_total[15m]) > 0
        annotations:
          summary: The plugin of {{ $labels.table }} is failing. The writer's log names the ledger and the event.
      - alert: LumenWebhooksWaiting
        expr: lumenqraph_webhook_oldest_pending_age_seconds > 900 and increase(lumenqraph_webhook_delivered_total[15m]) == 0
        annotations:
          summary: Webhook deliveries are pending and none is being made. Is a dispatcher running?
