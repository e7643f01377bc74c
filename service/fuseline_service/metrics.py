"""Prometheus counters and histograms. A label only ever names a model or version that exists."""

import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Self

import msgspec
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from fuseline_service.errors import ServiceError
from fuseline_service.overdue import overdue

_REQUEST_BUCKETS = tuple(step * 10.0**power for power in range(-4, 2) for step in (1, 2.5, 5))
_BUILD_BUCKETS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)
_ROW_BUCKETS = tuple(2**power for power in range(11))


class RequestMetrics(msgspec.Struct):
    """The labels and timings of one request, which are recorded when its `with` block ends."""

    on_end: Callable[["RequestMetrics"], None]
    start: float = msgspec.field(default_factory=time.perf_counter)
    end: float = 0
    status: int = 200
    model: str = ""
    version: int | None = None
    seconds: tuple[float, float] | None = None  # in the queue, and computing
    input_tokens: int = 0
    output_tokens: int = 0
    runtime_fallback: str | None = None
    fallback_partitions: Mapping[tuple[str, str], int] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.record(self.status)
        elif isinstance(error, Exception):  # and not a cancellation, as when the service stops
            self.record(ServiceError.of(error).status)

    def record(self, status: int) -> None:
        self.status, self.end = status, time.perf_counter()
        self.on_end(self)


class Metrics:
    """Requests and runs are counted at the next tick or scrape, so that no answer waits for it."""

    def __init__(self, requested_device: str, actual_device: str) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._versions: dict[str, set[int]] = {}
        # Finding a series by its labels costs more than adding to it.
        self._series = cache(lambda metric, *labels: metric.labels(*labels))
        self._finished: list[RequestMetrics] = []
        self._runs: list[tuple[str, int | None, int]] = []
        self.plan_cache = {"hit": 0, "miss": 0}

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"fuseline_{name}", text, labels, registry=registry)

        def seconds(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            name, rounded = f"fuseline_{name}_seconds", [round(edge, 6) for edge in buckets]
            return Histogram(name, text, ("model", "version"), registry=registry, buckets=rounded)

        self._requests = counter("requests", "Inference requests.", "model", "version", "status")
        self._fallback_executions = counter(
            "fallback_executions", "Fallback partitions run.", "model", "engine", "code"
        )
        self._runtime_fallbacks = counter(
            "runtime_fallbacks", "Requests served by the source model.", "model", "code"
        )
        self._tokens = counter("tokens", "Tokens of the text routes.", "model", "direction")
        self._restarts = counter("worker_restarts", "Workers that died or hung.", "model")
        self._cuda_graphs = counter(
            "cuda_graphs", "CUDA graphs captured, replayed and dropped.", "model", "event"
        )
        self._cache_requests = counter("plan_cache_requests", "Plan look-ups.", "result")
        self._request = seconds("request", "Whole inference requests.", _REQUEST_BUCKETS)
        self._queue = seconds("queue", "Waits for the worker.", _REQUEST_BUCKETS)
        self._compute = seconds("compute", "Runs of the model.", _REQUEST_BUCKETS)
        self._first_token = seconds("first_token", "Waits for a first token.", _REQUEST_BUCKETS)
        self._next_token = seconds("next_token", "Times between two tokens.", _REQUEST_BUCKETS)
        self._build = seconds("build", "Builds, or their look-ups in the cache.", _BUILD_BUCKETS)
        self._batch_rows = Histogram(
            "fuseline_batch_rows",
            "Rows in each run of the model.",
            ("model", "version"),
            registry=registry,
            buckets=_ROW_BUCKETS,
        )
        for result in self.plan_cache:
            self._cache_requests.labels(result)
        Gauge(
            "fuseline_device_info",
            "The device that was asked for, and the one in use.",
            ("requested", "actual"),
            registry=registry,
        ).labels(requested_device, actual_device).set(1)

    def follow(self, model: str, versions: set[int]) -> None:
        """Learn which of a model's versions exist, and drop the series of the others."""
        self._catch_up()
        self._series.cache_clear()
        for gone in self._versions.pop(model, set()) - versions:
            timings = (self._request, self._queue, self._compute, self._build)
            token_timings = (self._first_token, self._next_token)
            for metric in (self._requests, self._batch_rows, *timings, *token_timings):
                metric.remove_by_labels({"model": model, "version": str(gone)})
        if versions:
            self._versions[model] = versions
            # A series that starts at zero lets an alert see its first increase.
            self._restarts.labels(model)
            return
        for counter in (
            self._requests,
            self._fallback_executions,
            self._runtime_fallbacks,
            self._tokens,
            self._restarts,
            self._cuda_graphs,
        ):
            counter.remove_by_labels({"model": model})

    def plan_cache_asked(self, *, hit: bool) -> None:
        result = "hit" if hit else "miss"
        self.plan_cache[result] += 1
        self._cache_requests.labels(result).inc()

    def built(self, model: str, version: int, seconds: float) -> None:
        if version in self._versions.get(model, ()):
            self._build.labels(model, version).observe(seconds)

    def ran(self, model: str, version: int | None, rows: int) -> None:
        self._runs.append((model, version, rows))
        overdue.add(self._catch_up)

    def first_token(self, model: str, version: int, seconds: float) -> None:
        if version in self._versions.get(model, ()):
            self._series(self._first_token, model, version).observe(seconds)

    def next_token(self, model: str, version: int, seconds: float) -> None:
        if version in self._versions.get(model, ()):
            self._series(self._next_token, model, version).observe(seconds)

    def worker_restarted(self, model: str) -> None:
        if model in self._versions:
            self._restarts.labels(model).inc()

    def cuda_graph(self, model: str, event: str) -> None:
        if model in self._versions:
            self._series(self._cuda_graphs, model, event).inc()

    def request(self) -> RequestMetrics:
        return RequestMetrics(self._take)

    def scrape(self) -> bytes:
        self._catch_up()
        return generate_latest(self.registry)

    def _take(self, request: RequestMetrics) -> None:
        self._finished.append(request)
        overdue.add(self._catch_up)

    def _catch_up(self) -> None:
        finished, runs, self._finished, self._runs = self._finished, self._runs, [], []
        for request in finished:
            self._count(request)
        for model, version, rows in runs:
            if version in self._versions.get(model, ()):
                self._series(self._batch_rows, model, version).observe(rows)

    def _count(self, request: RequestMetrics) -> None:
        model, version = request.model if request.model in self._versions else "", request.version
        if version not in self._versions.get(model, ()):
            self._requests.labels(model, "", request.status).inc()
            return
        self._series(self._requests, model, version, request.status).inc()
        self._series(self._request, model, version).observe(request.end - request.start)
        if request.seconds:
            self._series(self._queue, model, version).observe(request.seconds[0])
            self._series(self._compute, model, version).observe(request.seconds[1])
        if request.input_tokens:
            self._series(self._tokens, model, "input").inc(request.input_tokens)
        if request.output_tokens:
            self._series(self._tokens, model, "output").inc(request.output_tokens)
        if request.runtime_fallback:
            self._runtime_fallbacks.labels(model, request.runtime_fallback).inc()
        elif request.fallback_partitions:
            for (engine, code), count in request.fallback_partitions.items():
                self._fallback_executions.labels(model, engine, code).inc(count)
