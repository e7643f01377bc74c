groups:
  - name: fuseline
    rules:
      # A counter's series appears with its first event, which increase() can't see. So all of its
      # value counts if the process is new, or if a scrape 10 minutes ago did not have the series.
      # After a gap in the scrapes, an old series is not taken for a new one.
      - record: fuseline:just_started
        expr: time() - process_start_time_seconds < 600 and on (job, instance) fuseline_device_info
      - record: fuseline:requests:increase10m
        expr: |
          (fuseline_requests_total and on (job, instance) fuseline:just_started)
          or (fuseline_requests_total unless fuseline_requests_total offset 10m)
            and on (job, instance) fuseline_device_info offset 10m
          or increase(fuseline_requests_total[10m])
      - record: fuseline:runtime_fallbacks:increase10m
        expr: |
          (fuseline_runtime_fallbacks_total and on (job, instance) fuseline:just_started)
          or (fuseline_runtime_fallbacks_total unless fuseline_runtime_fallbacks_total offset 10m)
            and on (job, instance) fuseline_device_info offset 10m
          or increase(fuseline_runtime_fallbacks_total[10m])
      - record: fuseline:worker_restarts:increase10m
        expr: |
          (fuseline_worker_restarts_total and on (job, instance) fuseline:just_started)
          or (fuseline_worker_restarts_total unless fuseline_worker_restarts_total offset 10m)
            and on (job, instance) fuseline_device_info offset 10m
          or increase(fuseline_worker_restarts_total[10m])

      - alert: FuselineUnexpectedFallback
        expr: |
          max by (namespace, job, model, version, engine, code) (
            fuseline_plan_fallbacks{unexpected="true"}
          ) > 0
        labels: {severity: critical}
        annotations:
          summary: >-
            A kernel of {{ $labels.engine }} failed its check ({{ $labels.code }}) in
            {{ $labels.model }}, so ONNX Runtime runs that part. The reason is in
            /models/{{ $labels.model }}/plan?version={{ $labels.version }}.

      - alert: FuselineRuntimeFallbacksRising
        expr: |
          sum by (namespace, job, model) (fuseline:runtime_fallbacks:increase10m)
          / sum by (namespace, job, model) (fuseline:requests:increase10m) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The source model, not the plan, serves {{ $value | humanizePercentage }} of the requests
            to {{ $labels.model }}. The code of fuseline_runtime_fallbacks_total says why.

      - alert: FuselineModelNotServing
        expr: |
          max by (namespace, job, model) (
            fuseline_model_versions{state="failed", default="true"}
          ) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            The default version of {{ $labels.model }} has failed on at least one replica.
            /models/{{ $labels.model }} and the log say why.

      - alert: FuselineVersionFailed
        expr: |
          max by (namespace, job, model) (
            fuseline_model_versions{state="failed", default="false"}
          ) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            A version of {{ $labels.model }} other than its default has failed. Read its error, then
            upload it again or delete it.

      - alert: FuselineRecordDamaged
        expr: max by (namespace, job) (fuseline_model_versions{state="damaged"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            The store has a model's record that can't be read. The log names it; restore it from a
            backup.

      # With `cuda` the service would not have started, which FuselineDown reports.
      - alert: FuselineGpuNotUsed
        expr: |
          fuseline_device_info{requested!="cpu", actual="cpu"}
          unless on (job, instance) fuseline_host_gpus == 0
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.instance }} has a GPU in its host, but serves on the CPU. `fuseline doctor`
            says why. If the CPU is meant, start it with --device cpu.

      - alert: FuselineDown
        expr: up{job=~".*fuseline.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.instance }} can't be scraped. If it refuses to start, as it does without its
            GPU, its log says why.

      - alert: FuselineWorkerRestarts
        expr: sum by (namespace, job, model) (fuseline:worker_restarts:increase10m) > 0
        labels: {severity: warning}
        annotations:
          summary: A worker of {{ $labels.model }} died or hung in the last 10 minutes.

      - alert: FuselineQueueFull
        expr: |
          sum by (namespace, job, model) (fuseline:requests:increase10m{status="429"})
          / sum by (namespace, job, model) (fuseline:requests:increase10m) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the requests to {{ $labels.model }} get a 429.
            Add workers or replicas, or raise max_queue.

      - alert: FuselineSlowRequests
        expr: |
          histogram_quantile(
            0.99, sum by (namespace, job, model, le) (rate(fuseline_request_seconds_bucket[5m]))
          ) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The slowest 1% of the requests to {{ $labels.model }} take over
            {{ $value | humanizeDuration }}.
