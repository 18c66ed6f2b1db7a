# Prometheus alert rules for specray's /metrics.
groups:
  - name: specray
    rules:
      - alert: SpecrayNoReplica
        expr: specray:num_replicas == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.model_name }} can serve.
      - alert: SpecrayServerErrors
        expr: increase(specray:request_errors_total{code=~"internal_error|unavailable"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Requests for {{ $labels.model_name }} fail with {{ $labels.code }}. See the log.
      - alert: SpecrayRefusingLoad
        expr: rate(specray:request_errors_total{code="queue_full"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The queue for {{ $labels.model_name }} is full, so requests get 429. Add replicas.
      - alert: SpecrayLongQueueTime
        expr: >-
          histogram_quantile(0.95,
          sum by (le, model_name)(rate(specray:request_queue_time_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty for {{ $labels.model_name }} waits for over 10 s.
      - alert: SpecraySlowRequests
        expr: >-
          histogram_quantile(0.95,
          sum by (le, model_name)(rate(specray:e2e_request_latency_seconds_bucket[5m]))) > 300
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty for {{ $labels.model_name }} takes over five minutes.
      - alert: SpecrayConfigRefused
        expr: specray:config_refused == 1
        labels: {severity: warning}
        annotations:
          summary: The last user_config for {{ $labels.model_name }} was refused. /status says why.
      - alert: SpecrayReplicaRestarting
        expr: increase(specray:replica_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: Replicas of {{ $labels.model_name }} keep being replaced. See the ranks' logs.
      - alert: SpecrayRequestsResumed
        expr: increase(specray:requests_resumed_total[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: Requests for {{ $labels.model_name }} lost a replica, and paused.
      - alert: SpecrayDrafterRestarting
        expr: increase(specray:drafter_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: A drafter of replica {{ $labels.replica }} keeps dying, which costs speed.
      - alert: SpecraySpeculationSlows
        expr: >-
          specray:spec_decode_estimated_speedup < 0.95
          and rate(specray:target_passes_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Drafts slow replica {{ $labels.replica }} down. Replace a fixed length by auto.
      - alert: SpecrayQueueing
        expr: specray:num_requests_waiting > specray:num_requests_running
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More requests wait than run on replica {{ $labels.replica }}. Add replicas.
      - alert: SpecrayPreempting
        expr: rate(specray:num_preemptions_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The KV cache of replica {{ $labels.replica }} is too small for its batch.
