"""An upload past a limit is refused, and costs the service nothing."""

import base64
import json
import socket

import onnx
import pytest

from tests.service.harness import COUNTER, adder, expect, parse, refused, running

BYTES, FILES = 100_000, 4
LIMITS = {
    "FUSELINE_MAX_UPLOAD_BYTES": BYTES,
    "FUSELINE_MAX_UPLOAD_FILES": FILES,
    "FUSELINE_MAX_NODES": 8,
    "FUSELINE_MAX_NESTING": 1,
    "FUSELINE_MAX_BUILD_BYTES": 500 << 20,
}


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    environment = {name: str(value) for name, value in LIMITS.items()}
    with running(tmp_path_factory.mktemp("limited"), environment=environment) as service:
        service.serve("kept", adder(1), data={f"unused{n}": b"" for n in range(FILES - 1)})
        yield service


@pytest.fixture(autouse=True)
def unharmed(limited):
    before = limited.stored(), limited.children(), set(limited.data.glob("scratch/*"))
    yield
    assert (limited.stored(), limited.children(), set(limited.data.glob("scratch/*"))) == before
    assert limited.answer("kept", {"x": [1]}) == [2]


def load(service, files):
    parameters = {f"file:1/{name}": base64.b64encode(x).decode() for name, x in files.items()}
    return service.http.post("/v2/repository/models/m/load", json={"parameters": parameters})


def test_a_stated_length_past_the_limit_is_refused_before_the_body_is_sent(limited):
    address = limited.http.base_url.host, limited.http.base_url.port
    head = f"POST /models?name=m HTTP/1.1\r\nHost: localhost\r\nContent-Length: {BYTES + 1}\r\n"
    with socket.create_connection(address, timeout=90) as connection:
        connection.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_too_many_bytes_are_refused_however_they_come(limited):
    for response in (
        limited.upload("m", adder(0), data={"w": bytes(8 << 20)}),
        limited.http.post("/models?name=m", content=iter([bytes(BYTES), b"x"])),
        load(limited, {"model.onnx": adder(0), "w": bytes(BYTES)}),
    ):
        refused(response, 413, "upload_too_large", "100,000 bytes", "FUSELINE_MAX_UPLOAD_BYTES")


def test_too_many_files_are_refused_however_they_come(limited):
    data = {f"w{number}": b"" for number in range(FILES)}
    for response in (
        limited.upload("m", adder(0), data=data),
        limited.upload("m", adder(0), samples=["{}"] * FILES),
        load(limited, {"model.onnx": adder(0), **data}),
    ):
        refused(response, 413, "upload_too_large", "4 files", "FUSELINE_MAX_UPLOAD_FILES")


def test_too_many_nodes_are_refused(limited):
    chain = " ".join(f"v{number + 1} = Neg(v{number})" for number in range(9))
    response = limited.upload("m", parse(f"g (float v0) => (float v9) {{ {chain} }}"))
    refused(response, 413, "model_too_large", "8 nodes", "FUSELINE_MAX_NODES")


@pytest.mark.slow
def test_nesting_too_deep_is_refused(limited):
    model = onnx.load_from_string(COUNTER)
    model.graph.node[0].attribute[0].g.node.append(onnx.load_from_string(COUNTER).graph.node[0])
    response = limited.upload("m", model.SerializeToString())
    refused(response, 413, "model_too_large", "1 deep", "FUSELINE_MAX_NESTING")


def test_a_tensor_larger_than_a_builds_memory_is_refused_without_being_made(limited):
    model = parse("""g (float x) => (float y) <int64[2] shape = {1000000, 1000000}> {
        huge = ConstantOfShape(shape)  sum = ReduceSum<keepdims = 0>(huge)  y = Add(x, sum) }""")
    refused(limited.upload("m", model), 413, "model_too_large", "ConstantOfShape", "3,814,697 MiB")


@pytest.mark.slow
def test_a_tensor_whose_size_shows_only_in_a_run_meets_the_limit_on_memory(limited):
    model = parse("""g (int64[1] shape) => (float y) {
        huge = ConstantOfShape<value = float[1] {1}>(shape)
        waves = Sin(huge)  more = Cos(waves)  y = ReduceSum<keepdims = 0>(more) }""")
    response = limited.upload("m", model, samples=[json.dumps({"shape": [1 << 28]})])
    refused(response, 413, "build_limit", "500 MiB", "FUSELINE_MAX_BUILD_BYTES")


@pytest.mark.slow
def test_a_loop_that_outlasts_the_builds_time_costs_that_upload_alone(tmp_path):
    with running(tmp_path, environment={"FUSELINE_MAX_BUILD_SECONDS": "4"}) as service:
        response = service.upload("m", COUNTER, samples=[json.dumps({"steps": 2**62})])
        refused(response, 413, "build_limit", "4 s", "FUSELINE_MAX_BUILD_SECONDS")
        assert service.children() == set()
        assert expect(service.http.get("/models"), 200) == {"models": []}
