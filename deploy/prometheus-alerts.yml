# Name this file under rule_files in prometheus.yml. docs/telemetry.md describes the metrics.
groups:
  - name: kvferry-store
    rules:
      - alert: KVFerryStoreDown
        expr: up == 0 and on (job, instance) present_over_time(kvferry_store_leases[6h])
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The store at {{ $labels.instance }} does not answer.
          description: Its engines compute every prompt that their own caches lack.

      - alert: KVFerryStoreTooSmall
        expr: >
          sum by (job, instance) (rate(kvferry_prompt_tokens_total{outcome="evicted"}[30m]))
          / sum by (job, instance) (rate(kvferry_prompt_tokens_total{outcome!="peer"}[30m])) > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of prompt tokens were stored, but evicted.'
          description: Raise --memory, --disk-size, the namespace's --quota or --ttl-s.

      - alert: KVFerryEnginesIncompatible
        expr: rate(kvferry_prompt_tokens_total{outcome="incompatible"}[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Engines on {{ $labels.instance }} cannot load one another's KV.
          description: The log of each engine names the difference.

      - alert: KVFerryDiskDamage
        expr: increase(kvferry_store_damaged_entries_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: Entries of the {{ $labels.tier }} of {{ $labels.instance }} were damaged or unreadable.
          description: They were dropped, and never served. Check the device or the bucket.

      - alert: KVFerryDiskLosingWrites
        expr: rate(kvferry_store_unwritten_entries_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Entries do not reach the {{ $labels.tier }} of {{ $labels.instance }}.
          description: It is full, failing, out of reach or too slow. The store's log says which.

      - alert: KVFerryLeaseStuck
        expr: kvferry_store_oldest_lease_seconds > 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A get or put on {{ $labels.instance }} has lasted {{ $value | humanizeDuration }}.
          description: A frozen writer keeps its memory until its process goes on or ends.

      - alert: KVFerryStoreOnSlowLink
        expr: rate(kvferry_store_link_fallbacks_total[5m]) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Clients on the host of {{ $labels.instance }} copy over TCP.
          description: kvferry top names them. Give them the store's unix:// address.

  - name: kvferry-vllm
    rules:
      - alert: KVFerryEngineWithoutStore
        expr: >
          sum by (job, instance) (
            rate(vllm:kvferry_prompt_tokens_total{outcome=~"store_unreachable|timed_out"}[5m])
          ) / sum by (job, instance) (rate(vllm:kvferry_prompt_tokens_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} computes {{ $value | humanizePercentage }} of its prompt tokens for want of an answer.'
          description: Its store is unreachable, or its store or a peer stalls. Its log says which.

      - alert: KVFerryHandOffsFailing
        expr: >
          sum by (job, instance, reason) (rate(vllm:kvferry_failed_hand_offs_total[5m]))
          / ignoring (reason) group_left
          sum by (job, instance) (rate(vllm:kvferry_lookup_seconds_count[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests on {{ $labels.instance }} lose their hand-off: {{ $labels.reason }}.'
          description: The decode engine does the prefill's work again. Between hosts, both need the same KVFERRY_TOKEN.

      - alert: KVFerryTicketsExpiring
        expr: rate(vllm:kvferry_kv_expired_reqs_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Nobody comes for the prompts that {{ $labels.instance }} has prefilled.
          description: Each holds its blocks for lease_s. Check the router and the decode engines.

      - alert: KVFerryEngineOnSlowLink
        expr: rate(vllm:kvferry_link_fallbacks_total[5m]) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: '{{ $labels.instance }} uses TCP within one host, for each {{ $labels.operation }}.'
          description: Let both sides reach one Unix socket, or set links to tcp if this is intended.
