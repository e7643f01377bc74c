"""OpenTelemetry spans. Without the OTEL_ variables they are off, and the SDK is not imported."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from typing import TYPE_CHECKING

from opentelemetry import trace

# This import raises if OTEL_PROPAGATORS names one that is not installed, such as b3. FastAPI makes
# it too, so this module must be imported before FastAPI is.
try:
    from opentelemetry import propagate

    _propagator_fault = ""
except ValueError as _error:
    _propagator_fault = str(_error)
    os.environ.pop("OTEL_PROPAGATORS", None)
    from opentelemetry import propagate

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 2  # with the drain, under the 30 s after which Kubernetes kills a pod

tracer: trace.Tracer | None = None  # the path of a request checks this before it does any more


@contextmanager
def exporting() -> Iterator[None]:
    """Trace while the block lasts, if the environment asks for it. The end flushes the spans."""
    global tracer
    try:
        provider = _provider()
    except ValueError as error:  # a cluster may set the variables for all of its programs
        log.warning("tracing is off: %s", error)
        provider = None
    for variable in ("OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_TRACES_HEADERS"):
        os.environ.pop(variable, None)  # they hold keys, and children run other people's models
    if not provider:
        yield
        return
    tracer = provider.get_tracer("fuseline", version("fuseline"))
    try:
        yield
    finally:
        tracer = None
        # The SDK would wait 30 s for a collector that does not answer.
        flush = threading.Thread(target=provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)


@contextmanager
def server_span(
    name: str, headers: Mapping[str, str], attributes: Mapping[str, str]
) -> Iterator[trace.Span]:
    """The span of a request, under the one that its `traceparent` names."""
    assert tracer
    with tracer.start_as_current_span(
        name,
        propagate.extract(headers),
        trace.SpanKind.SERVER,
        attributes,
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        yield span


def name_model(model: str, number: int) -> None:
    attributes: dict[str, str | int] = {"fuseline.model": model, "fuseline.version": number}
    trace.get_current_span().set_attributes(attributes)


def record_wait_and_run(queued: float, started: float) -> None:
    """Both have ended now. The times are by time.monotonic; `started` is 0 if it never ran."""
    assert tracer
    now = time.time_ns()
    offset = now - time.monotonic_ns()
    began = round(started * 1e9) + offset if started else now
    tracer.start_span("queue", start_time=round(queued * 1e9) + offset).end(began)
    if started:
        tracer.start_span("run", start_time=began).end(now)


@contextmanager
def build(model: str, on_stage: Callable[[str], None]) -> Iterator[Callable[[str], None]]:
    """A span for a build. What it yields calls `on_stage`, and starts a span for that stage."""
    if not (active := tracer):
        yield on_stage
        return
    stages: list[trace.Span] = []

    def start_stage(name: str) -> None:
        on_stage(name)
        if stages:
            stages.pop().end()
        stages.append(active.start_span(name))

    with active.start_as_current_span("build", attributes={"fuseline.model": model}):
        try:
            yield start_stage
        finally:
            if stages:
                stages.pop().end()


def _provider() -> "TracerProvider | None":
    names = [name.strip() for name in os.getenv("OTEL_TRACES_EXPORTER", "").lower().split(",")]
    if names == [""]:
        names = ["otlp" if _otlp_setting("ENDPOINT") else "none"]
    if "none" in names or os.getenv("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    if _propagator_fault:
        log.warning("OTEL_PROPAGATORS is ignored, and `traceparent` is read: %s", _propagator_fault)
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "fuseline"}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for name in names:
        provider.add_span_processor(BatchSpanProcessor(_exporter(name)))
    return provider


def _otlp_setting(name: str) -> str:
    own, general = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return (os.getenv(own) or os.getenv(general) or "").strip()


def _exporter(name: str) -> "SpanExporter":
    if name == "console":
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        return ConsoleSpanExporter()
    if name != "otlp":
        raise ValueError(f"OTEL_TRACES_EXPORTER can't be {name!r}; use otlp, console or none")
    protocol = _otlp_setting("PROTOCOL") or "http/protobuf"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    message = f"OTEL_EXPORTER_OTLP_PROTOCOL can't be {protocol!r}; use http/protobuf or grpc"
    raise ValueError(message)
