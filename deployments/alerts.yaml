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
