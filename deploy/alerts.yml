# docs/operations.md says what to do for each. The thresholds are a starting point.
groups:
  - name: rankstream
    rules:
      - alert: RankstreamNoWorker
        expr: absent(rankstream_ready == 1)
        for: 1m
        labels: { severity: page }
        annotations: { summary: No worker is ready. }
      - alert: RankstreamWorkerNotReady
        # A target that is down is ours if it had our metrics lately, whatever its job is called.
        expr: rankstream_ready == 0 or (up == 0 and on (job, instance) last_over_time(rankstream_ready[1d]))
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: A worker is not ready. }
      - alert: RankstreamDegraded
        expr: >-
          sum by (cause) (rate(rankstream_requests_total{status="degraded"}[5m]))
          / ignoring (cause) group_left sum(rate(rankstream_requests_total[5m])) > 0.01
        for: 2m
        labels: { severity: page }
        annotations: { summary: Over 1% of responses are degraded. }
      - alert: RankstreamInvalidRequests
        expr: sum(rate(rankstream_requests_total{status="error"}[5m])) / sum(rate(rankstream_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: Over 1% of requests are invalid. }
      - alert: RankstreamSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(rankstream_request_seconds_bucket[5m]))) > 0.25
        for: 5m
        labels: { severity: page }
        annotations: { summary: The p99 latency is over 250 ms. }
      - alert: RankstreamBacklog
        expr: sum(rankstream_lag) > 100 + 10 * sum(rate(rankstream_requests_total[1m]))
        for: 2m
        labels: { severity: page }
        annotations: { summary: Over ten seconds of requests are waiting. }
      - alert: RankstreamOverloaded
        expr: sum(rate(rankstream_http_requests_total{fate=~"shed|abandoned"}[5m])) > 0.01 * sum(rate(rankstream_requests_total[5m]))
        for: 2m
        labels: { severity: page }
        annotations: { summary: Over 1% of requests are shed or abandoned over HTTP. }
      - alert: RankstreamUnrecorded
        expr: increase(rankstream_http_requests_total{fate="unrecorded"}[15m]) > 0
        labels: { severity: ticket }
        annotations: { summary: Some HTTP rankings did not reach Kafka. }
      - alert: RankstreamStateTrouble
        expr: max(rankstream_state_trouble) == 1
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: The parameters topic is away or has lost a state. }
      - alert: RankstreamLiveDataBehind
        expr: max by (kind, name) (rankstream_live_staleness_seconds) > 15 or min by (kind, name) (rankstream_live_current) == 0
        for: 1m
        labels: { severity: page }
        annotations: { summary: A live table or a counter is behind its topic. }
      - alert: RankstreamFeedbackUncounted
        expr: >-
          sum by (name) (rankstream:event_rate{fate=~"no_key|unrecorded|unknown_request"})
          - (sum by (name) (rankstream:event_rate{fate="found_later"}) or 0 * sum by (name) (rankstream:event_rate))
          > 0.05 * sum by (name) (rankstream:event_rate{fate!="found_later"})
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: Over 5% of a counter's events have no key. }
      - alert: RankstreamRowsRejected
        expr: max by (name) (rankstream_table_rejected_keys) > 0
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: A live table has keys whose last record could not be applied. }
      - alert: RankstreamKeysScattered
        expr: max by (name) (rankstream_table_scattered_keys) > 0
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: A live table has keys in several partitions. }
      - alert: RankstreamCounterGap
        expr: max by (name) (rankstream_counter_gap) > 0
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: A counter lacks events. }
      - alert: RankstreamCounterUnsaved
        expr: max by (name) (rankstream_counter_unsaved) > 0
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: A counter's checkpoints cannot be saved. }
      - alert: RankstreamPackageRefused
        expr: increase(rankstream_refusals_total[15m]) > 0
        labels: { severity: ticket }
        annotations: { summary: A worker refused a package. }
      - alert: RankstreamPackageStale
        expr: max by (algorithm) (rankstream_package_age_seconds) > 2 * 86400
        labels: { severity: ticket }
        annotations: { summary: The package is over two days old. }
      - alert: RankstreamFeatureMissing
        expr: rankstream:missing_rate - rankstream:missing_rate offset 1h > 0.2
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: A feature is missing far more often than an hour ago. }
      - alert: RankstreamDrift
        expr: avg by (algorithm, feature) (rankstream_drift) > 0.15
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: A feature or the score has left its training distribution. }
      - alert: RankstreamSchemaUnavailable
        expr: sum(rankstream_awaiting_schema) > 0 or sum(increase(rankstream_requests_total{cause="schema_unavailable"}[5m])) > 0
        for: 1m
        labels: { severity: page }
        annotations: { summary: Requests need a schema that the registry does not give. }
      - record: rankstream:event_rate
        expr: max by (name, fate) (rate(rankstream_counter_events_total[15m]))
      - record: rankstream:missing_rate
        expr: >-
          sum by (algorithm, feature) (rate(rankstream_missing_values_total[10m]))
          / on (algorithm) group_left sum by (algorithm) (rate(rankstream_actions_total[10m]))
      - record: rankstream:cache_hit_rate
        expr: 1 - sum(rate(rankstream_cache_misses_total[5m])) / sum(rate(rankstream_cache_keys_total[5m]))
