"""Spans, as an OTLP receiver on loopback gets them."""

import secrets
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import numpy as np
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from fuseline_service import tracing
from tests.service.harness import COUNTER, FOR_EVER, adder, eventually, expect, running
from tests.service.triton_grpc import GRPC, connect, failing, tensor

PARENT = "b7ad6b7169203331"
ERROR = 2  # a span's status code


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.resources = [], []

    def Export(self, request, context):
        for batch in request.resource_spans:
            self.resources.append(attributes(batch.resource))
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, trace_id):
        """By name, once the request's own span, which ends last, has come."""

        def found():
            spans = [span for span in self.spans if span.trace_id.hex() == trace_id]
            return any(span.parent_span_id.hex() == PARENT for span in spans) and spans

        return {span.name: span for span in eventually(found)}


@contextmanager
def over_http(receiver):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["Content-Length"]))
            receiver.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def attributes(holder):
    return {
        each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes
    }


def new_trace(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{PARENT}-{flags}"}


def assert_within(parent, *children):
    """One after the other."""
    assert {child.parent_span_id for child in children} == {parent.span_id}
    times = [t for each in children for t in (each.start_time_unix_nano, each.end_time_unix_nano)]
    times = [parent.start_time_unix_nano, *times, parent.end_time_unix_nano]
    assert times == sorted(times)


@pytest.fixture(scope="module")
def receiver():
    return Receiver()


@pytest.fixture(scope="module")
def traced(receiver, tmp_path_factory):
    with over_http(receiver) as url:
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
        variables |= {"OTEL_EXPORTER_OTLP_HEADERS": "key=secret", "no_proxy": "*"}
        with running(tmp_path_factory.mktemp("traced"), *GRPC, environment=variables) as service:
            service.upload_trace, service.http.headers = new_trace()
            service.serve("sum", adder(1))
            service.http.headers = {}
            yield service


def test_an_upload_has_a_span_for_each_stage_of_its_build(traced, receiver):
    spans = receiver.trace(traced.upload_trace)
    assert_within(spans["POST /models"], spans["build"])
    stages = ("loading", "recognising", "compiling", "verifying the model")
    assert_within(spans["build"], *(spans[stage] for stage in stages))
    assert attributes(spans["build"]) == {"fuseline.model": "sum"}
    assert receiver.resources[0]["service.name"] == "fuseline"
    assert all("OTEL_EXPORTER_OTLP_HEADERS" not in child.environ() for child in traced.children())


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_a_request_joins_its_callers_trace_with_its_wait_and_its_run(traced, receiver, transport):
    trace_id, headers = new_trace()
    if transport == "http":
        x = {"name": "x", "datatype": "INT64", "shape": [1], "data": [1]}
        expect(traced.http.post("/v2/models/sum/infer", json={"inputs": [x]}, headers=headers), 200)
        name, status = "POST /v2/models/{name}/infer", ("http.response.status_code", 200)
    else:
        with connect(traced) as client:
            client.infer("sum", [tensor("x", np.array([1]))], headers=headers)
        name, status = "inference.GRPCInferenceService/ModelInfer", ("rpc.grpc.status_code", 0)
    spans = receiver.trace(trace_id)
    assert spans.keys() == {name, "queue", "run"}
    assert_within(spans[name], spans["queue"], spans["run"])
    assert {status, ("fuseline.model", "sum")} <= attributes(spans[name]).items()


@pytest.mark.slow
def test_a_deadline_is_an_error_of_the_span_and_a_clients_mistake_is_not(traced, receiver):
    traced.serve("counter", COUNTER)
    trace_id, headers = new_trace()
    body = {"model": "counter", "inputs": FOR_EVER, "timeout_ms": 100}
    expect(traced.http.post("/infer", json=body, headers=headers), 504)
    spans = receiver.trace(trace_id)
    assert spans["POST /infer"].status.code == ERROR
    assert spans["run"].end_time_unix_nano - spans["queue"].start_time_unix_nano > 90e6
    trace_id, headers = new_trace()
    with connect(traced) as client, failing("NOT_FOUND"):
        client.get_model_metadata("absent", headers=headers)
    (span,) = receiver.trace(trace_id).values()
    assert (attributes(span)["rpc.grpc.status_code"], span.status.code) == (5, 0)


def test_probes_and_traces_that_are_not_sampled_leave_no_span(traced, receiver):
    (unsampled, quiet), (probed, probe), (last, headers) = new_trace("00"), new_trace(), new_trace()
    for path, each in (("/models", quiet), ("/readyz", probe), ("/models/sum/plan", headers)):
        expect(traced.http.get(path, headers=each), 200)
    assert receiver.trace(last).keys() == {"GET /models/{name}/plan"}
    assert not {unsampled, probed} & {span.trace_id.hex() for span in receiver.spans}


@pytest.mark.slow
def test_spans_go_over_grpc_too_and_are_flushed_at_the_stop(tmp_path):
    receiver, server = Receiver(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    variables = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{port}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_SERVICE_NAME": "mine",
        "OTEL_BSP_SCHEDULE_DELAY": "600000",
        "no_proxy": "*",
    }
    with running(tmp_path, environment=variables) as service:
        service.get("/stats")
    server.stop(None)
    assert [span.name for span in receiver.spans] == ["GET /stats"]
    assert receiver.resources[0]["service.name"] == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_silent_collector_and_a_missing_propagator_hold_up_nothing(tmp_path, protocol):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_EXPORTER_OTLP_TIMEOUT": "60",
            "OTEL_PROPAGATORS": "tracecontext,baggage,b3",
            "no_proxy": "*",
        }
        with running(tmp_path, environment=variables) as service:
            service.get("/stats")
            service.process.terminate()
            assert service.process.wait(15) == 0
            assert "OTEL_PROPAGATORS is ignored" in service.log.read_text()


@pytest.mark.parametrize("variable", ["OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_PROTOCOL"])
def test_a_value_that_we_lack_turns_tracing_off_with_a_warning(variable, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv(variable, "zipkin")
    with tracing.exporting():
        assert tracing.tracer is None
    assert f"tracing is off: {variable} can't be 'zipkin'" in caplog.text


def test_without_its_variables_the_sdk_is_not_even_imported(service):
    imported = service.log.read_text()
    assert "fuseline_service.tracing" in imported
    assert "opentelemetry.sdk" not in imported
