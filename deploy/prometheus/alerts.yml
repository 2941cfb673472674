# The thresholds suit people who wait for their replies. A batch job fills the queue on purpose.
groups:
  - name: paged
    rules:
      - alert: PagedDown
        expr: up{job="paged"} == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} gives no metrics"
          description: The daemon has ended, cannot be reached, or is still downloading or loading its model.

      - alert: PagedStuck
        expr: vllm:num_requests_running * (rate(paged:steps_total[2m]) == bool 0) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has running requests but ends no step"
          description: The device may hang. If /livez fails too, restart the daemon.

      - alert: PagedRequestsFail
        expr: >-
          sum without (finished_reason) (rate(vllm:request_success_total{finished_reason="error"}[5m]))
          / sum without (finished_reason) (rate(vllm:request_success_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests on {{ $labels.instance }} end in an error"
          description: The clients' error messages name the cause.

      - alert: PagedRefusesRequests
        expr: rate(paged:refused_requests_total{reason="overload"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} turns {{ $value | humanize }} requests a second away"
          description: A limit on the queue, the connections or the bytes in flight has been reached. Add a replica.

      - alert: PagedQueueStaysLong
        expr: vllm:num_requests_waiting > 16
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} requests wait on {{ $labels.instance }}"
          description: Add a replica, or raise --max-num-seqs if the KV pool has room.

      - alert: PagedFirstTokenIsSlow
        expr: histogram_quantile(0.99, rate(vllm:time_to_first_token_seconds_bucket[5m])) > 5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The p99 time to the first token on {{ $labels.instance }} is {{ $value | humanizeDuration }}"
          description: Requests wait in the queue, or long prompts miss the prefix cache.

      - alert: PagedPoolIsTooSmall
        expr: rate(vllm:num_preemptions_total[5m]) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Requests on {{ $labels.instance }} lose their pages and are computed again"
          description: Try --kv-cache-dtype fp8, a higher --gpu-memory-utilization or a lower --max-num-seqs.

      - alert: PagedCacheTierIsOff
        expr: (1 - paged:kv_tier_enabled{tier="disk"}) * paged:kv_tier_capacity_bytes > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has given up its disk tier"
          description: The disk is full or fails. Requests are served, with fewer cache hits.
