"""Too many clients, slow ones, and those that close early."""

import gzip
import json
import resource
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from http.client import IncompleteRead
from pathlib import Path

import psutil
import pytest

from tests.service.harness import (
    adder,
    eventually,
    expect,
    parse,
    paused,
    refused,
    response_on,
    running,
)

pytestmark = pytest.mark.slow

MIB = 1 << 20
ZEROS = parse("g (int64[1] n) => (float[m] y) { y = ConstantOfShape(n) }")
TOTAL = parse("g (float[n] x) => (float[1] y) { y = ReduceSum(x) }")
LARGE = json.dumps({"model": "sum", "inputs": {"x": [1]}}).ljust(MIB).encode()


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    limits = {"FUSELINE_MAX_INFLIGHT_BYTES": str(MIB), "FUSELINE_MAX_TRANSFER_SECONDS": "1"}
    with_few_descriptors = ("sh", "-c", 'ulimit -Sn 256; exec "$@"', "sh")
    command = (*with_few_descriptors, sys.executable, "-m", "fuseline_service")
    with running(tmp_path_factory.mktemp("tight"), command=command, environment=limits) as service:
        service.serve("sum", adder(1))
        (service.worker,) = service.children()
        yield service
        assert "Traceback" not in service.log.read_text()


def head(path, *lines):
    return "\r\n".join([f"POST {path} HTTP/1.1", "Host: test", *lines, "", ""]).encode()


def test_past_the_budget_large_bodies_get_429_and_small_requests_go_on(tight):
    forms = [
        {"content": LARGE},
        {"content": iter([LARGE])},
        {"content": gzip.compress(LARGE), "headers": {"Content-Encoding": "gzip"}},
        {"content": LARGE * 32, "headers": {"Connection": "close"}},
    ]
    with paused(tight.worker), tight.half_done("/infer", LARGE, len(LARGE)) as holder:
        with tight.unanswered("sum", {"x": [2]}), ThreadPoolExecutor(4) as pool:
            eventually(lambda: tight.metric("fuseline_queue_depth") == 1)
            for response in pool.map(lambda form: tight.http.post("/infer", **form), forms):
                refused(response, 429, "overloaded", "1,048,576", "MAX_INFLIGHT_BYTES")
                assert response.headers["retry-after"] == "1"
        refused(tight.infer("absent", {"x": [1]}), 404, "model_not_found")
        tight.get("/healthz")
        tight.worker.resume()
        expect(response_on(holder), 200)
    assert tight.metric("fuseline_requests_total", status="429") >= len(forms)


def test_an_upload_may_be_slow_but_gets_408_if_it_stalls(tight):
    model = adder(9)
    with tight.half_done("/models?name=slow&wait=false", b"", len(model)) as connection:
        for byte in model:  # for twice the time that a MiB may take
            time.sleep(2 / len(model))
            connection.sendall(bytes([byte]))
        expect(response_on(connection), 202)
    expect(tight.http.delete("/models/slow"), 204)
    with tight.half_done("/models?name=slow", b"x", MIB) as connection:
        refused(response_on(connection), 408, "request_timeout", "no more of the body")


def test_a_body_that_trickles_gets_408_and_gives_its_share_back(tight):
    def answered():
        with suppress(BlockingIOError):
            connection.send(b" ")
            return connection.recv(1, socket.MSG_PEEK)

    with tight.half_done("/infer", b"{", MIB) as connection:
        connection.setblocking(False)
        eventually(answered)
        connection.setblocking(True)
        refused(response_on(connection), 408, "request_timeout", "MAX_TRANSFER_SECONDS")
        expect(tight.http.post("/infer", content=LARGE), 200)


@pytest.mark.parametrize("keep", ["keep-alive", "close"])
def test_an_answer_that_is_never_read_is_cut_off_and_gives_its_share_back(tight, keep):
    tight.upload("zeros", ZEROS, samples=[json.dumps({"n": [3]})]).raise_for_status()
    size = {"name": "n", "datatype": "INT64", "shape": [1], "data": [8 * MIB]}
    body = json.dumps({"inputs": [size], "parameters": {"binary_data_output": True}}).encode()
    lines = f"Content-Length: {len(body)}", f"Connection: {keep}"
    with tight.connect() as connection:
        connection.sendall(head("/v2/models/zeros/infer", *lines) + body)
        assert connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
        eventually(lambda: tight.http.post("/infer", content=LARGE).is_success)
        with pytest.raises((IncompleteRead, ConnectionResetError)):
            response_on(connection)
    assert len(tight.http.post("/v2/models/zeros/infer", content=body).content) > 32 * MIB


@pytest.mark.parametrize("slow", [False, True])
def test_a_client_that_half_closes_gets_its_answer(tight, slow):
    with paused(tight.worker), tight.unanswered("sum", {"x": [1]}) as connection:
        connection.shutdown(socket.SHUT_WR)
        if slow:  # until the service has checked that the client is still there
            connection.recv(1, socket.MSG_PEEK)
        tight.worker.resume()
        assert expect(response_on(connection), 200)["outputs"]["y"]["data"] == [2]
        assert connection.recv(1) == b""


def test_the_work_of_a_client_that_has_left_is_dropped(tight):
    counted = partial(tight.metric, "fuseline_requests_total", model="sum", status="400")
    before = counted()
    with paused(tight.worker):
        with tight.unanswered("sum", {"x": [1]}):
            pass
        eventually(lambda: counted() == before + 1, seconds=20)


def test_json_of_millions_of_tiny_lists_is_refused_unparsed(tight):
    body = b"[" + b"[[[[[[]]]]]]," * MIB + b"0]"
    refused(tight.http.post("/infer", content=body), 413, "request_too_large", "lists and objects")


def test_the_limit_on_descriptors_is_raised_and_running_out_is_named(tight):
    process = psutil.Process(tight.process.pid)
    soft, hard = process.rlimit(resource.RLIMIT_NOFILE)
    assert soft == min(hard, 1 << 20)
    model = adder(7)
    with tight.connect() as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
        expect(response_on(connection), 200)
        process.rlimit(resource.RLIMIT_NOFILE, (3, hard))
        try:
            time.sleep(6)  # so that each of the service's periodic checks meets the limit too
            connection.sendall(head("/models?name=m", f"Content-Length: {len(model)}") + model)
            response = response_on(connection)
        finally:
            process.rlimit(resource.RLIMIT_NOFILE, (soft, hard))
    refused(response, 503, "too_many_open_files", "file descriptors")
    assert "Traceback" not in tight.log.read_text()


def large_request(form, **parameters):
    """Of about 16 MiB."""
    tensor = {"name": "x", "datatype": "FP32", "shape": [4 * MIB]}
    if form == "binary":
        tensor["parameters"] = {"binary_data_size": 16 * MIB}
    else:
        tensor["data"] = [0.5] * 4 * MIB
    text = json.dumps({"inputs": [tensor], "parameters": parameters}, separators=",:").encode()
    body = text + bytes(16 * MIB) if form == "binary" else text
    lines = f"Content-Length: {len(body)}", f"Inference-Header-Content-Length: {len(text)}"
    return head("/v2/models/total/infer", *lines) + body


def status_of(service, request):
    with service.connect() as connection:
        connection.sendall(request)
        return response_on(connection).status_code


def test_requests_that_expire_leave_no_memory_behind(tight):
    others = tight.children()
    tight.serve("total", TOTAL)
    (worker,) = tight.children() - others
    process, request = psutil.Process(tight.process.pid), large_request("binary", timeout=50_000)
    before = process.memory_info().rss
    with paused(worker):
        assert {status_of(tight, request) for _ in range(20)} == {504}
        assert process.memory_info().rss - before < 8 * len(request)


def test_a_flood_of_large_bodies_stays_under_900_mib_and_some_are_served(tmp_path):
    with running(tmp_path) as service, ThreadPoolExecutor(150) as pool:
        service.serve("total", TOTAL)
        for form in ("binary", "json"):
            statuses = Counter(pool.map(partial(status_of, service), [large_request(form)] * 150))
            status = Path(f"/proc/{service.process.pid}/status").read_text()
            peak = int(status.partition("VmHWM:")[2].split()[0]) << 10
            assert statuses[200] and statuses.keys() <= {200, 429}, form
            assert peak < 900 * MIB, form
