# Prometheus alert rules. docs/monitoring.md describes each metric.
groups:
  - name: seawall
    rules:
      - alert: SeawallDown
        expr: up == 0 and on (job, instance) max_over_time(seawall_build_info[1h])
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"

      - alert: SeawallServerErrors
        expr: |
          sum by (job, route) (rate(seawall_responses_total{code="5xx"}[5m]))
            / sum by (job, route) (rate(seawall_responses_total[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the responses on {{ $labels.route }} are server errors"

      - alert: SeawallUpstreamFailing
        expr: |
          sum by (job, route) (rate(seawall_upstream_calls_total{code=~"5xx|error"}[5m]))
            / sum by (job, route) (rate(seawall_upstream_calls_total[5m])) > 0.2
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the upstream calls for {{ $labels.route }} fail"
          description: Stale copies may hide this from clients, until stale_if_error ends.

      - alert: SeawallBreakerOpen
        expr: max by (job, route) (seawall_breaker_open) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The breaker of {{ $labels.route }} is open"
          description: Misses get a stale copy, the route's fallback or 503 until the upstream recovers.

      - alert: SeawallShedding
        expr: sum by (job, route) (rate(seawall_requests_total{outcome="overload"}[5m])) > 0.1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Misses on {{ $labels.route }} are refused for want of a fill slot"
          description: Speed up the upstream, or raise upstream.max_fills if it can bear more.

      - alert: SeawallLockRefusals
        expr: sum by (job, route) (rate(seawall_requests_total{outcome="lock"}[5m])) > 0.1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Writes to {{ $labels.route }} do not get their lock"

      - alert: SeawallHitRatioFell
        expr: |
          sum by (job) (rate(seawall_upstream_calls_saved_total[10m])) / sum by (job) (rate(seawall_requests_total[10m]))
            < 0.5 * sum by (job) (rate(seawall_upstream_calls_saved_total[6h])) / sum by (job) (rate(seawall_requests_total[6h]))
          and sum by (job) (rate(seawall_requests_total[10m])) > 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The cache saves less than half its usual share of calls
          description: The dashboard's advice and seawall_not_stored_total give the reason.

      - alert: SeawallGateNotProtecting
        expr: seawall_gate_loaded == 0 or seawall_gate_doubted == 1 or seawall_gate_failed_loads >= 3
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The gate of {{ $labels.route }} on {{ $labels.instance }} has no filter that it trusts"
          description: The log names the fault in its source, or the reason for doubt.

      - alert: SeawallRedisOutOfReach
        expr: seawall_redis_up == 0 or min_over_time(seawall_redis_unsent_records[1m]) > 100
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot use Redis"
          description: Reads are still answered, for outage_ttl at most. Other instances do not hear of its writes.

      - alert: SeawallDatabaseNotFollowed
        expr: seawall_database_up == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not hear of changes in the database"
          description: Reads are still answered, from copies for outage_ttl at most. `seawall check --connect` says why.

      - alert: SeawallDatabaseLagging
        expr: quantile_over_time(0.5, seawall_database_lag_seconds[10m]) > 0.1 and seawall_database_up == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Changes reach {{ $labels.instance }} {{ $value | humanizeDuration }} after their commit"
          description: Writes through seawall wait as long. Look for large transactions, or a reader that lacks CPU.

      - alert: SeawallReloadFailed
        expr: seawall_reload_failed == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused its new file, and runs on the old settings"
          description: The log says why. A restart may fail, or bring the new settings.

      - alert: SeawallShadowDiffersForAnotherCaller
        expr: |
          sum by (job, route) (increase(seawall_shadow_differed_total{caller="other"}[30m]))
            / sum by (job, route) (increase(seawall_shadow_compared_total{caller="other"}[30m])) > 0.1
        labels: { severity: info }
        annotations:
          summary: "Out of shadow mode, {{ $labels.route }} could give one caller another's answer"

      - alert: SeawallLogLinesLost
        expr: increase(seawall_log_lines_lost_total[10m]) > 0
        labels: { severity: info }
        annotations:
          summary: "The log of {{ $labels.instance }} is not read fast enough"
