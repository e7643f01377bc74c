# For `promtool test rules`. In values, `1x5` repeats, `0+2x5` grows and `_x5` is absent.
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - name: an unexpected fallback fires until its version goes, and an expected one never
    interval: 1m
    input_series:
      - series: 'fuseline_plan_fallbacks{job="fuseline", instance="a", model="m", code="mismatch", unexpected="true"}'
        values: 1x5 stale
      - series: 'fuseline_plan_fallbacks{job="fuseline", instance="a", model="n", code="slower", unexpected="false"}'
        values: 3x10
    promql_expr_test:
      - expr: count by (model) (ALERTS{alertname="FuselineUnexpectedFallback", alertstate="firing"})
        eval_time: 1m
        exp_samples: [{labels: '{model="m"}', value: 1}]
      - expr: ALERTS{alertname="FuselineUnexpectedFallback", alertstate="firing"}
        eval_time: 7m
        exp_samples: []

  - name: run-time fallbacks fire above 1% of the requests, once they last
    interval: 1m
    input_series:
      - series: 'fuseline_device_info{job="fuseline", instance="a", requested="cuda", actual="cuda:0"}'
        values: 1x60
      - series: 'process_start_time_seconds{job="fuseline", instance="a"}'
        values: -9000x60
      - series: 'fuseline_requests_total{job="fuseline", instance="a", model="m", status="200"}'
        values: 0+100x60
      - series: 'fuseline_runtime_fallbacks_total{job="fuseline", instance="a", model="m"}'
        values: _x20 20+20x9 200x30
      - series: 'fuseline_requests_total{job="fuseline", instance="a", model="rare", status="200"}'
        values: 0+1000x60
      - series: 'fuseline_runtime_fallbacks_total{job="fuseline", instance="a", model="rare"}'
        values: 0+1x60
    promql_expr_test:
      - expr: ALERTS{alertname="FuselineRuntimeFallbacksRising", alertstate="firing"}
        eval_time: 23m
        exp_samples: []
      - expr: count by (model) (ALERTS{alertname="FuselineRuntimeFallbacksRising", alertstate="firing"})
        eval_time: 26m
        exp_samples: [{labels: '{model="m"}', value: 1}]
      - expr: ALERTS{alertname="FuselineRuntimeFallbacksRising", alertstate="firing"}
        eval_time: 45m
        exp_samples: []

  - name: a burst of 429s counts though it is the first value of its series
    interval: 1m
    input_series:
      - series: 'fuseline_device_info{job="fuseline", instance="a", requested="cuda", actual="cuda:0"}'
        values: 1x60
      - series: 'process_start_time_seconds{job="fuseline", instance="a"}'
        values: -9000x60
      - series: 'fuseline_requests_total{job="fuseline", instance="a", model="m", status="200"}'
        values: 0+100x60
      - series: 'fuseline_requests_total{job="fuseline", instance="a", model="m", status="429"}'
        values: _x20 50x40
      - series: 'fuseline_requests_total{job="fuseline", instance="a", model="n", status="400"}'
        values: 0+9x60
    promql_expr_test:
      - expr: ALERTS{alertname="FuselineQueueFull", alertstate="firing"}
        eval_time: 19m
        exp_samples: []
      - expr: count by (model) (ALERTS{alertname="FuselineQueueFull", alertstate="firing"})
        eval_time: 26m
        exp_samples: [{labels: '{model="m"}', value: 1}]
      - expr: ALERTS{alertname="FuselineQueueFull", alertstate="firing"}
        eval_time: 32m
        exp_samples: []

  - name: old events are not news to a Prometheus that starts late or misses scrapes
    interval: 1m
    input_series:
      - series: 'fuseline_device_info{job="fuseline", instance="a", requested="cuda", actual="cuda:0"}'
        values: 1x14 stale _x14 1x30
      - series: 'process_start_time_seconds{job="fuseline", instance="a"}'
        values: -9000x14 stale _x14 -9000x30
      - series: 'fuseline_worker_restarts_total{job="fuseline", instance="a", model="m"}'
        values: 4x14 stale _x14 4x30
    promql_expr_test:
      - expr: ALERTS{alertname="FuselineWorkerRestarts", alertstate="firing"}
        eval_time: 2m
        exp_samples: []
      - expr: ALERTS{alertname="FuselineWorkerRestarts", alertstate="firing"}
        eval_time: 32m
        exp_samples: []

  - name: a worker's restart fires for 10 minutes
    interval: 1m
    input_series:
      - series: 'fuseline_device_info{job="fuseline", instance="a", requested="cuda", actual="cuda:0"}'
        values: 1x60
      - series: 'process_start_time_seconds{job="fuseline", instance="a"}'
        values: -9000x60
      - series: 'fuseline_worker_restarts_total{job="fuseline", instance="a", model="m"}'
        values: 0x19 1x40
    promql_expr_test:
      - expr: ALERTS{alertname="FuselineWorkerRestarts", alertstate="firing"}
        eval_time: 19m
        exp_samples: []
      - expr: count by (model) (ALERTS{alertname="FuselineWorkerRestarts", alertstate="firing"})
        eval_time: 21m
        exp_samples: [{labels: '{model="m"}', value: 1}]
      - expr: ALERTS{alertname="FuselineWorkerRestarts", alertstate="firing"}
        eval_time: 32m
        exp_samples: []

  - name: a new process's events count though they equal the old one's
    interval: 1m
    input_series:
      - series: 'fuseline_device_info{job="fuseline", instance="a", requested="cuda", actual="cuda:0"}'
        values: 1x60
      - series: 'process_start_time_seconds{job="fuseline", instance="a"}'
        values: -9000x19 1190x40
      - series: 'fuseline_worker_restarts_total{job="fuseline", instance="a", model="m"}'
        values: 1x60
    promql_expr_test:
      - expr: ALERTS{alertname="FuselineWorkerRestarts", alertstate="firing"}
        eval_time: 19m
        exp_samples: []
      - expr: count by (model) (ALERTS{alertname="FuselineWorkerRestarts", alertstate="firing"})
        eval_time: 21m
        exp_samples: [{labels: '{model="m"}', value: 1}]
      - expr: ALERTS{alertname="FuselineWorkerRestarts", alertstate="firing"}
        eval_time: 32m
        exp_samples: []

  - name: the CPU fires only where a GPU was looked for, and the host has one
    interval: 1m
    input_series:
      - series: 'fuseline_device_info{job="fuseline", instance="a", requested="auto", actual="cpu"}'
        values: 1x5
      - series: 'fuseline_device_info{job="fuseline", instance="b", requested="auto", actual="cuda:0"}'
        values: 1x5
      - series: 'fuseline_device_info{job="fuseline", instance="c", requested="cpu", actual="cpu"}'
        values: 1x5
      - series: 'fuseline_device_info{job="fuseline", instance="d", requested="auto", actual="cpu"}'
        values: 1x5
      - series: 'fuseline_host_gpus{job="fuseline", instance="a"}'
        values: 1x5
      - series: 'fuseline_host_gpus{job="fuseline", instance="d"}'
        values: 0x5
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="FuselineGpuNotUsed", alertstate="firing"})
        eval_time: 1m
        exp_samples: [{labels: '{instance="a"}', value: 1}]

  - name: failed versions and damaged records fire once they last, and other states never
    interval: 1m
    input_series:
      - series: 'fuseline_model_versions{job="fuseline", instance="a", model="m", state="failed", default="true"}'
        values: 1x10
      - series: 'fuseline_model_versions{job="fuseline", instance="a", model="n", state="failed", default="false"}'
        values: 2x10
      - series: 'fuseline_model_versions{job="fuseline", instance="a", model="n", state="unloaded", default="true"}'
        values: 1x10
      - series: 'fuseline_model_versions{job="fuseline", instance="a", model="brief", state="failed", default="true"}'
        values: _x5 1 stale
      - series: 'fuseline_model_versions{job="fuseline", instance="a", state="damaged", default="true"}'
        values: 0x6 1x4
    promql_expr_test:
      - expr: count by (model) (ALERTS{alertname="FuselineModelNotServing", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{model="m"}', value: 1}]
      - expr: count by (model) (ALERTS{alertname="FuselineVersionFailed", alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{model="n"}', value: 1}]
      - expr: ALERTS{alertname="FuselineRecordDamaged"}
        eval_time: 6m
        exp_samples: []
      - expr: count(ALERTS{alertname="FuselineRecordDamaged", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{}', value: 1}]

  - name: a service that stays down fires, and a restart or another job does not
    interval: 1m
    input_series:
      - series: 'up{job="fuseline", instance="a"}'
        values: 1 0 0 1x6 0x10
      - series: 'up{job="other", instance="b"}'
        values: 0x20
    promql_expr_test:
      - expr: ALERTS{alertname="FuselineDown", alertstate="firing"}
        eval_time: 8m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="FuselineDown", alertstate="firing"})
        eval_time: 16m
        exp_samples: [{labels: '{instance="a"}', value: 1}]

  - name: latency fires when over 1% of the requests take over a second, for 10 minutes
    interval: 1m
    input_series:
      - series: 'fuseline_request_seconds_bucket{job="fuseline", instance="a", model="m", le="1.0"}'
        values: 0+95x30
      - series: 'fuseline_request_seconds_bucket{job="fuseline", instance="a", model="m", le="2.5"}'
        values: 0+100x30
      - series: 'fuseline_request_seconds_bucket{job="fuseline", instance="a", model="m", le="+Inf"}'
        values: 0+100x30
      - series: 'fuseline_request_seconds_bucket{job="fuseline", instance="a", model="n", le="1.0"}'
        values: 0+995x30
      - series: 'fuseline_request_seconds_bucket{job="fuseline", instance="a", model="n", le="2.5"}'
        values: 0+1000x30
      - series: 'fuseline_request_seconds_bucket{job="fuseline", instance="a", model="n", le="+Inf"}'
        values: 0+1000x30
    promql_expr_test:
      - expr: ALERTS{alertname="FuselineSlowRequests", alertstate="firing"}
        eval_time: 8m
        exp_samples: []
      - expr: count by (model) (ALERTS{alertname="FuselineSlowRequests", alertstate="firing"})
        eval_time: 13m
        exp_samples: [{labels: '{model="m"}', value: 1}]
