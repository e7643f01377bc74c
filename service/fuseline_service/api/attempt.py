"""What every request for a model does: find its version, keep a deadline, and be counted."""

import time
from typing import Self

from fuseline_service import tracing
from fuseline_service.errors import ServiceError
from fuseline_service.metrics import RequestMetrics
from fuseline_service.models.registry import ModelRegistry


class Attempt:
    """Its `with` block turns a `TimeoutError` into the client's error."""

    __slots__ = ("_metrics", "_start", "deadline", "deployment", "model", "number", "timeout_ms")

    def __init__(
        self,
        registry: ModelRegistry,
        name: str,
        version: int | None,
        timeout_ms: float | None,
        metrics: RequestMetrics,
    ) -> None:
        self.model = model = registry.model(name)
        metrics.model = model.name
        metrics.version = self.number = model.number(version)
        if tracing.tracer:
            tracing.name_model(model.name, self.number)
        self.deployment = registry.answering(model, version)
        self.timeout_ms = min(timeout_ms or model.settings.timeout_ms, model.settings.timeout_ms)
        self._metrics, self._start = metrics, time.monotonic()
        self.deadline = self._start + self.timeout_ms / 1000

    def __enter__(self) -> Self:
        self.deployment.usage.last_at = time.time()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        usage = self.deployment.usage
        outcome = usage.failed if error else usage.succeeded
        outcome.count += 1
        outcome.seconds += time.monotonic() - self._start
        if isinstance(error, TimeoutError):
            whose = "request's" if self.timeout_ms < self.model.settings.timeout_ms else "model's"
            message = f"there was no answer in {self.timeout_ms:g} ms; raise the {whose} timeout_ms"
            raise ServiceError("deadline_exceeded", message) from None

    def ran(self, queue_seconds: float, compute_seconds: float, fallback: str | None) -> None:
        usage, metrics = self.deployment.usage, self._metrics
        usage.queue_seconds += queue_seconds
        usage.compute_seconds += compute_seconds
        metrics.seconds = (queue_seconds, compute_seconds)
        metrics.runtime_fallback, metrics.fallback_partitions = fallback, self.deployment.fallbacks
