"""Keys, limits, the budget in flight, deadlines, cancelling and draining hold over gRPC too."""

import json
import queue
import socket

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from tests.service.harness import COUNTER, adder, eventually, expect, paused, refused, running
from tests.service.triton_grpc import (
    GRPC,
    address,
    channel_to,
    connect,
    failing,
    raw_request,
    stub_for,
    tensor,
)

ADMIN, INFER = ([("authorization", f"Bearer {key}")] for key in ("admin", "infer"))
MIB = 1 << 20
X = np.array([1])


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    flags = (*GRPC, "--admin-key", "admin", "--infer-key", "infer", "--log-format", "json")
    limits = {"FUSELINE_MAX_REQUEST_BYTES": str(8 * MIB), "FUSELINE_MAX_INFLIGHT_BYTES": str(MIB)}
    limits["FUSELINE_MAX_TRANSFER_SECONDS"] = "2"
    with running(tmp_path_factory.mktemp("guarded"), *flags, environment=limits) as service:
        service.http.headers["Authorization"] = "Bearer admin"
        service.serve("sum", adder(1))
        (service.worker,) = service.children()
        service.serve("counter", COUNTER)
        yield service
        assert all(json.loads(line) for line in service.log.read_text().splitlines())
        assert "Traceback" not in service.log.read_text()


@pytest.fixture(scope="module")
def stub(guarded):
    with stub_for(guarded) as connected:
        yield connected


def counted(service, model, status):
    return service.metric("fuseline_requests_total", model=model, status=str(status))


def test_only_probes_need_no_key_and_changes_need_the_admins(guarded, stub):
    service = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    for method in service.methods:
        call, request = getattr(stub, method.name), getattr(service_pb2, method.input_type.name)()
        if method.name in ("ServerLive", "ServerReady"):
            assert call(request).ListFields()
            continue
        with failing("UNAUTHENTICATED", "Bearer KEY"):
            list(call(iter([request]))) if method.client_streaming else call(request)
    with connect(guarded) as client:
        assert client.infer("sum", [tensor("x", X)], headers=dict(INFER)).as_numpy("y") == 2
        for change in (client.load_model, client.unload_model):
            with failing("UNAUTHENTICATED", "not the admin key"):
                change("sum", headers=dict(INFER))
        client.load_model("sum", headers=dict(ADMIN))


def test_an_error_has_its_code_and_a_call_has_its_line_in_the_log(guarded, stub):
    call = stub.ModelInfer.future(
        raw_request("no", "x", X), metadata=[*INFER, ("x-request-id", "a")]
    )
    assert dict(call.trailing_metadata()) == {
        "fuseline-code": "model_not_found",
        "x-request-id": "a",
    }
    lines = map(json.loads, guarded.log.read_text().splitlines())
    (line,) = (line for line in lines if line.get("request_id") == "a")
    assert (line["method"], line["grpc_status"]) == ("ModelInfer", "NOT_FOUND")


def test_a_message_may_reach_the_request_limit_but_not_pass_it(stub):
    request = raw_request("sum", "x", x := np.arange(MIB - 100))
    assert stub.ModelInfer(request, metadata=INFER).raw_output_contents == [(x + 1).tobytes()]
    for compression in (None, grpc.Compression.Gzip):
        with failing("RESOURCE_EXHAUSTED", str(8 * MIB)):
            request = raw_request("sum", "x", np.zeros(MIB, np.int64))
            stub.ModelInfer(request, metadata=INFER, compression=compression)


def test_both_transports_share_the_budget_and_small_requests_still_pass(guarded, stub):
    large = raw_request("sum", "x", np.arange(MIB // 4))
    with paused(guarded.worker):
        first = stub.ModelInfer.future(large, metadata=INFER)
        eventually(lambda: guarded.metric("fuseline_queue_depth"))
        waiting = [stub.ModelInfer.future(large, metadata=INFER) for _ in range(2)]
        # One may wait for room. With a budget's worth waiting, the other is refused at once.
        (early,) = eventually(lambda: [call for call in waiting if call.done()])
        with failing("RESOURCE_EXHAUSTED", "FUSELINE_MAX_INFLIGHT_BYTES"):
            early.result()
        stub.ModelInfer(raw_request("counter", "steps", np.array(3)), metadata=INFER)
    assert [bool(call.result().outputs) for call in (first, *waiting) if call is not early] == [
        1,
        1,
    ]
    assert guarded.answer("sum", {"x": np.arange(50_000)})[-1] == 50_000


def test_a_full_queue_refuses(guarded, stub):
    expect(guarded.http.patch("/models/sum", json={"max_queue": 1}), 200)
    request = raw_request("sum", "x", X)
    with paused(guarded.worker):
        calls = [stub.ModelInfer.future(request, metadata=INFER) for _ in range(2)]
        eventually(lambda: guarded.metric("fuseline_queue_depth") == 1)
        with failing("RESOURCE_EXHAUSTED", "max_queue"):
            stub.ModelInfer(request, metadata=INFER)
        refused(guarded.infer("sum", {"x": [1]}), 429, "queue_full")
    expect(guarded.http.patch("/models/sum", json={"max_queue": 256}), 200)
    assert all(call.exception() is None or "max_queue" in call.details() for call in calls)


@pytest.mark.parametrize("how", ["deadline", "timeout", "cancel", "cancel a stream"])
def test_a_run_that_nobody_waits_for_is_stopped_and_counted(guarded, stub, how):
    status = 400 if "cancel" in how else 504
    before = counted(guarded, "counter", status)
    for_ever = raw_request("counter", "steps", np.array(2**62))
    if how == "deadline":
        with failing("DEADLINE_EXCEEDED"):
            stub.ModelInfer(for_ever, timeout=0.5, metadata=INFER)
    elif how == "timeout":
        for_ever.parameters["timeout"].int64_param = 200_000
        with failing("DEADLINE_EXCEEDED", "200 ms"):
            stub.ModelInfer(for_ever, metadata=INFER)
    else:
        last = guarded.get("/v2/models/counter/stats")["model_stats"][0]["last_inference"]
        if how == "cancel":
            call = stub.ModelInfer.future(for_ever, metadata=INFER)
        else:
            call = stub.ModelStreamInfer(iter([for_ever]), metadata=INFER)
        path = "/v2/models/counter/stats"
        eventually(lambda: guarded.get(path)["model_stats"][0]["last_inference"] > last)
        call.cancel()
    eventually(lambda: counted(guarded, "counter", status) == before + 1)
    assert guarded.answer("counter", {"steps": 3}, timeout_ms=20_000) == 3


@pytest.mark.parametrize("small_first", [0, 40])
def test_a_stream_that_is_never_read_is_cut_off_and_gives_its_share_back(guarded, small_first):
    """Small responses hold no share, but a large one may wait behind them."""
    narrow = [("grpc.http2.bdp_probe", 0), ("grpc.enable_http_proxy", 0)]
    sizes = [7000] * small_first + [MIB // 4]
    requests = [raw_request("sum", "x", np.arange(size)).SerializeToString() for size in sizes]
    with grpc.insecure_channel(address(guarded), narrow) as channel:
        before = counted(guarded, "sum", 200)
        stream = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        call = stream(iter(requests), metadata=INFER)
        eventually(lambda: counted(guarded, "sum", 200) == before + len(requests))
        eventually(lambda: guarded.infer("sum", {"x": np.arange(50_000)}).is_success, seconds=30)
        call.cancel()


def test_more_silent_calls_than_are_read_at_once_hold_up_no_other(guarded):
    nothing = queue.Queue()
    with channel_to(guarded) as channel:
        call = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")
        silent = [call.future(iter(nothing.get, None), metadata=INFER) for _ in range(40)]
        assert call(iter([raw_request("sum", "x", X).SerializeToString()]), metadata=INFER)
        assert not any(each.done() for each in silent)
    for _ in silent:
        nothing.put(None)


def test_a_call_whose_message_never_comes_is_cut_off(tmp_path):
    limits = {"FUSELINE_MAX_REQUEST_BYTES": str(4 * MIB), "FUSELINE_MAX_TRANSFER_SECONDS": "0.1"}
    nothing = queue.Queue()
    with running(tmp_path, *GRPC, environment=limits) as service, channel_to(service) as channel:
        call = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")
        with failing("DEADLINE_EXCEEDED", "in 0.4 s", "FUSELINE_MAX_TRANSFER_SECONDS"):
            call(iter(nothing.get, None), timeout=60)
    nothing.put(None)


def test_sigterm_answers_the_calls_in_progress_and_ends_idle_streams(tmp_path):
    with running(tmp_path, *GRPC) as service, stub_for(service) as stub:
        service.serve("m", adder(1))
        (worker,) = service.children()
        requests = queue.Queue()
        with paused(worker):
            calls = [stub.ModelInfer.future(raw_request("m", "x", X * n)) for n in range(3)]
            stream = stub.ModelStreamInfer(iter(requests.get, None))
            requests.put(raw_request("m", "x", X * 3))
            eventually(lambda: service.metric("fuseline_queue_depth") == 3)
            service.process.terminate()
            host, port = address(service).split(":")

            def refuses():
                with socket.socket() as probe:
                    return probe.connect_ex((host, int(port)))

            eventually(refuses)
        responses = [*(call.result() for call in calls), next(stream).infer_response]
        assert [r.raw_output_contents[0][0] for r in responses] == [1, 2, 3, 4]
        with failing("UNAVAILABLE", "stopping"):
            next(stream)
        requests.put(None)
        assert service.process.wait(20) == 0
        assert "Traceback" not in service.log.read_text()


def test_a_port_that_is_taken_stops_the_start(guarded, tmp_path):
    port = address(guarded).partition(":")[2]
    with pytest.raises(RuntimeError, match="--grpc-port"), running(tmp_path, "--grpc-port", port):
        pass
