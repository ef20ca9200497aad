# Each `runbook` is a section of the manual. `node` is a target label that the scrape must add.
groups:
  - name: tensorferry
    rules:
      - alert: TensorferrySustainedSpill
        expr: rate(tensorferry_spills_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.endpoint }} keeps spilling, because of {{ $labels.reason }}"
          runbook: docs/troubleshooting.md#messages-spill

      # Below the cap an arena grows instead, and fragmentation costs nothing.
      - alert: TensorferryArenaFragmented
        expr: >-
          tensorferry_arena_fragmentation_ratio > 0.7
          and tensorferry_arena_mapped_bytes > 0.9 * tensorferry_arena_limit_bytes
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The arena of {{ $labels.endpoint }} is at its cap, and fragmented"
          runbook: docs/troubleshooting.md#the-arena-is-fragmented

      # This and PinBudgetReached often happen once, before the first scrape, which increase() would miss.
      - alert: TensorferryUnexpectedFallback
        expr: >-
          tensorferry_path_fallbacks_total{reason=~"handoff_failed|segment_refused"}
          > (tensorferry_path_fallbacks_total offset 30m or 0 * tensorferry_path_fallbacks_total)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.endpoint }} cannot use shm with a peer on its node: {{ $labels.reason }}"
          runbook: docs/troubleshooting.md#a-peer-on-the-same-node-is-not-on-shm

      - alert: TensorferryPayloadPortBlocked
        expr: increase(tensorferry_path_fallbacks_total{reason="tcp_blocked"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.endpoint }} gets payloads from another node in ZeroMQ's slower chunks"
          runbook: docs/troubleshooting.md#the-payload-port-is-blocked

      - alert: TensorferryPinBudgetReached
        expr: >-
          tensorferry_pin_failures_total{reason="budget"}
          > (tensorferry_pin_failures_total offset 30m or 0 * tensorferry_pin_failures_total)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.endpoint }} has segments that do not fit pin.max"
          runbook: docs/troubleshooting.md#segments-are-not-pinned

      # Longer than the default ttl and request_timeout.
      - alert: TensorferryOldSlot
        expr: tensorferry_oldest_slot_age_seconds > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A slot of {{ $labels.endpoint }} has been held for over 15 minutes"
          runbook: docs/troubleshooting.md#memory-is-never-released

      - alert: TensorferryMessagesExpiring
        expr: increase(tensorferry_expired_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Messages or tickets expire unread at {{ $labels.endpoint }}"
          runbook: docs/troubleshooting.md#messages-expire

      - alert: TensorferryPeerDown
        expr: tensorferry_peer_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.endpoint }} has lost {{ $labels.peer }}"
          runbook: docs/troubleshooting.md#a-peer-is-down

      - alert: TensorferryStageDown
        expr: tensorferry_gateway_ready_replicas == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.endpoint }} has no ready replica of {{ $labels.stage }}"
          runbook: docs/troubleshooting.md#a-stage-has-no-ready-replica

      - alert: TensorferryHandlerStuck
        expr: tensorferry_stage_stuck_calls > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A call in {{ $labels.endpoint }} has passed its call_timeout"
          runbook: docs/troubleshooting.md#a-handler-is-stuck

      # Not by pipeline: a request that is refused on arrival has named none.
      - alert: TensorferryGatewayErrors
        expr: >-
          sum by (namespace, group) (rate(tensorferry_gateway_requests_total{status=~"INTERNAL|UNAVAILABLE|DATA_LOSS|RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED"}[5m]))
          > 0.05 * sum by (namespace, group) (rate(tensorferry_gateway_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the requests to {{ $labels.group }} fail"
          runbook: docs/troubleshooting.md#the-gateway-returns-errors

  # For autoscalers. Each is a total, to be divided by what one replica should carry.
  - name: tensorferry-load
    rules:
      - record: stage:tensorferry_load:sum
        expr: sum by (namespace, group, stage) (tensorferry_stage_running_calls + tensorferry_stage_queued_requests)

      - record: gateway:tensorferry_load:sum
        expr: sum by (namespace, group) (tensorferry_gateway_requests_in_flight)
