"""Each call, with the stock clients."""

import asyncio
import json
import os
import queue
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc.aio
from tritonclient.grpc import InferRequestedOutput, service_pb2
from tritonclient.utils import np_to_triton_dtype

from tests.service.datatypes import EVERY_TYPE, VALUES, assert_same
from tests.service.harness import ROOT, adder, parse
from tests.service.triton_grpc import (
    NO_PROXY,
    address,
    channel_to,
    connect,
    failing,
    raw_request,
    stub_for,
    tensor,
)

UNTUNED = json.dumps({"parameters": {"tuning": {"string_value": "off"}}})
SUM, X = "grpc-sum", np.array([1, 5, 3])
CONTENTS = {
    "bool": "bool",
    **{f"int{bits}": "int" for bits in (8, 16, 32)},
    **{f"uint{bits}": "uint" for bits in (8, 16, 32)},
    "int64": "int64",
    "uint64": "uint64",
    "float": "fp32",
    "double": "fp64",
    "string": "bytes",
}


@pytest.fixture(scope="module")
def client(service):
    with connect(service) as connected:
        for name, model in ((SUM, adder(1)), ("grpc-types", EVERY_TYPE)):
            connected.load_model(name, config=UNTUNED, files={"file:1/model.onnx": model})
        yield connected


@pytest.fixture(scope="module")
def stub(service, client):
    with stub_for(service) as connected:
        yield connected


def test_the_server_and_its_models_describe_themselves_as_over_http(service, client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.get_server_metadata(as_json=True) == service.get("/v2")
    asked = [(SUM, ""), (SUM, "1"), (SUM, "2"), (SUM, "x"), ("absent", "")]
    assert [client.is_model_ready(*each) for each in asked] == [True, True, False, False, False]
    metadata = client.get_model_metadata(SUM)
    assert (metadata.versions, metadata.platform) == (["1"], "onnxruntime_onnx")
    assert [(t.name, t.datatype, t.shape) for t in metadata.outputs] == [("y", "INT64", [-1])]
    config, over_http = client.get_model_config(SUM).config, service.get(f"/v2/models/{SUM}/config")
    assert config.max_batch_size == over_http["max_batch_size"] > 0
    assert config.HasField("dynamic_batching")
    with failing("NOT_FOUND", f"did you mean '{SUM}'"):
        client.get_model_metadata("grpc-sun")
    with channel_to(service) as channel:
        serving = b"\x08\x01"  # status: SERVING
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == serving


def test_requests_are_counted_in_the_statistics_and_the_metrics(service, client):
    def counts():
        (stats,) = client.get_inference_statistics(SUM, "1").model_stats
        spans = stats.inference_stats
        metrics = [service.metric("fuseline_requests_total", model=SUM, status=s) for s in statuses]
        return np.array([spans.success.count, spans.fail.count, *metrics])

    statuses = ("200", "400")
    before = counts()
    for _ in range(2):
        client.infer(SUM, [tensor("x", X)])
    with failing("INVALID_ARGUMENT", "no input 'z'"):
        client.infer(SUM, [tensor("z", X)])
    assert (counts() - before).tolist() == [2, 1, 2, 1]
    assert SUM in [each.name for each in client.get_inference_statistics().model_stats]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_every_datatype_comes_back_bit_for_bit(client, compression):
    inputs = [tensor(f"in_{kind}", array) for kind, array in VALUES.items()]
    outputs = [InferRequestedOutput(f"out_{kind}") for kind in reversed(VALUES)]
    result = client.infer(
        "grpc-types", inputs, outputs=outputs, request_id="mine", compression_algorithm=compression
    )
    assert_same(result, VALUES)
    response = result.get_response()
    assert (response.model_name, response.model_version, response.id) == ("grpc-types", "1", "mine")
    assert [out.name for out in response.outputs] == [out.name() for out in outputs]


def test_bfloat16_comes_back_too(service, client):
    service.serve("grpc-bf16", parse("g (bfloat16[n] x) => (bfloat16[n] y) { y = Identity(x) }"))
    values = np.array([1.5, -(2.0**100), np.inf], np.float32)
    result = client.infer("grpc-bf16", [tensor("x", values, datatype="BF16")])
    assert result.as_numpy("y").tolist() == values.tolist()


def typed_request(values):
    """float16 has no typed contents, so it goes raw."""
    request = service_pb2.ModelInferRequest(model_name="grpc-types")
    for kind, array in values.items():
        datatype = np_to_triton_dtype(VALUES[kind].dtype)
        given = request.inputs.add(name=f"in_{kind}", datatype=datatype, shape=array.shape)
        items = [t.encode() for t in array] if kind == "string" else array.tolist()
        if kind in CONTENTS:
            getattr(given.contents, f"{CONTENTS[kind]}_contents").extend(items)
        else:
            request.raw_input_contents.append(array.tobytes())
    return request


@pytest.mark.parametrize("length", [None, 0])
def test_typed_contents_give_the_same(stub, length):
    values = {kind: array[:length] for kind, array in VALUES.items()}
    assert_same(tritonclient.grpc.InferResult(stub.ModelInfer(typed_request(values))), values)


def test_a_typed_value_that_its_datatype_cant_hold_is_refused(stub):
    with failing("INVALID_ARGUMENT", "'in_int8'", "can't hold 128"):
        stub.ModelInfer(typed_request(VALUES | {"int8": np.array([1, 128])}))


def test_a_message_may_pass_grpcs_default_limit(client):
    x = np.arange(1 << 20)
    assert (client.infer(SUM, [tensor("x", x)]).as_numpy("y") == x + 1).all()


def test_a_request_with_a_priority_is_answered(client):
    assert (client.infer(SUM, [tensor("x", X)], priority=2).as_numpy("y") == X + 1).all()


def test_classification_gives_the_highest_scores(service, client):
    result = client.infer(SUM, [tensor("x", X)], outputs=[InferRequestedOutput("y", 2)])
    assert result.as_numpy("y").tolist() == [[b"2:0"], [b"6:0"], [b"4:0"]]


def one(**changes):
    return {"inputs": [{"name": "x", "datatype": "INT64", "shape": [3]} | changes]}


RAW = {"raw_input_contents": [X.tobytes()]}


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        (one(), "INVALID_ARGUMENT", "needs 3 values in contents.int64_contents"),
        (one(contents={"int_contents": [1, 2, 3]}), "INVALID_ARGUMENT", "int64_contents"),
        (one(contents={"int64_contents": [1, 2, 3]}) | RAW, "INVALID_ARGUMENT", "more entries"),
        (one(shape=[4]) | RAW, "INVALID_ARGUMENT", "24 bytes, not 32"),
        (one(shape=[-1]) | RAW, "INVALID_ARGUMENT", "negative size"),
        (one(shape=[1] * 33) | RAW, "INVALID_ARGUMENT", "32 axes"),
        (one(shape=[2**40]), "RESOURCE_EXHAUSTED", "FUSELINE_MAX_ELEMENTS"),
        (one(datatype="FP64") | RAW, "INVALID_ARGUMENT", "INT64 in the model, not FP64"),
        ({"inputs": one()["inputs"] * 2}, "INVALID_ARGUMENT", "twice"),
        ({}, "INVALID_ARGUMENT", "lacks the input 'x'"),
        (one() | RAW | {"model_version": "7"}, "NOT_FOUND", "no version 7"),
        (one() | RAW | {"outputs": [{"name": "z"}]}, "INVALID_ARGUMENT", "no output 'z'"),
        ({"parameters": {"timeout": {"string_param": "1"}}}, "INVALID_ARGUMENT", "an integer"),
        ({"parameters": {"sequence_id": {"int64_param": 4}}}, "UNIMPLEMENTED", "sequences"),
        ({"parameters": {"mine": {"bool_param": True}}}, "UNIMPLEMENTED", "'mine'"),
        (
            one(parameters={"shared_memory_region": {"string_param": "a"}}),
            "UNIMPLEMENTED",
            "shared memory",
        ),
    ],
)
def test_a_bad_request_gets_its_status_and_its_cause(stub, fields, status, words):
    with failing(status, words):
        stub.ModelInfer(service_pb2.ModelInferRequest(model_name=SUM, **fields))


@pytest.mark.parametrize(
    ("message", "status", "words"),
    [
        (b"\xff", "INVALID_ARGUMENT", "not a ModelInferRequest"),
        (b"\xff" * 100_000, "INVALID_ARGUMENT", "not a ModelInferRequest"),
        (b"\x2a\x00" * 100_000, "RESOURCE_EXHAUSTED", "65,536 fields"),  # empty inputs
    ],
    ids=["short", "long", "many fields"],
)
def test_bytes_that_are_no_request_are_refused(service, message, status, words):
    with channel_to(service) as channel, failing(status, words):
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(message)


def test_what_is_not_supported_says_so(client):
    with failing("UNIMPLEMENTED", "shared memory"):
        client.get_system_shared_memory_status()
    with failing("UNIMPLEMENTED", "OTEL_"):
        client.get_trace_settings()


def test_a_stream_answers_in_order_and_outlives_a_bad_request(client):
    answers = queue.Queue()
    client.start_stream(lambda result, error: answers.put(error or result))
    for number in range(200):
        name = "z" if number == 7 else "x"
        client.async_stream_infer(SUM, [tensor(name, X + number)], request_id=str(number))
    client.stop_stream()
    for number in range(200):
        answer = answers.get_nowait()
        if number == 7:
            assert "no input 'z'" in answer.message()
        else:
            assert answer.get_response().id == str(number)
            assert (answer.as_numpy("y") == X + number + 1).all()


def test_a_stream_may_ask_to_end_at_its_first_error(stub):
    requests = [raw_request(name, "x", X) for name in (SUM, "absent", SUM)]
    answers = stub.ModelStreamInfer(iter(requests), metadata=[("triton_grpc_error", "true")])
    assert next(answers).infer_response.parameters["triton_final_response"].bool_param
    with failing("NOT_FOUND", "'absent'"):
        next(answers)


def test_the_asyncio_client_works(service, client):
    async def requests():
        for number in range(3):
            yield {"model_name": SUM, "inputs": [tensor("x", np.arange(20_000) + number)]}

    async def ask():
        kind = tritonclient.grpc.aio.InferenceServerClient
        async with kind(address(service), channel_args=NO_PROXY) as other:
            assert await other.is_model_ready(SUM)
            calls = [other.infer(SUM, [tensor("x", X * n)], client_timeout=60) for n in range(50)]
            results = await asyncio.gather(*calls)
            streamed = [result async for result, _ in other.stream_infer(requests())]
        return [result.as_numpy("y")[0] for result in (*results, *streamed)]

    assert asyncio.run(ask()) == [*range(1, 51), 1, 2, 3]


def test_a_model_is_unloaded_and_loaded_again(client):
    def state():
        index = client.get_model_repository_index().models
        return [(each.version, each.state, each.reason) for each in index if each.name == SUM]

    client.unload_model(SUM)
    assert state() == [("1", "UNAVAILABLE", "unloaded")]
    with failing("UNAVAILABLE", "unloaded"):
        client.infer(SUM, [tensor("x", X)])
    client.load_model(SUM)
    assert state() == [("1", "READY", "")]
    with failing("UNIMPLEMENTED", "no ensembles"):
        client.load_model(SUM, config='{"ensemble_scheduling": {}}')


@pytest.mark.slow
def test_kserves_client_works_unchanged(service, client):
    python = ROOT / ".venv-kserve/bin/python"
    assert python.exists(), "`make test-slow` installs KServe's SDK"
    command = [python, Path(__file__).with_name("kserve_client.py"), address(service), SUM]
    printed = subprocess.check_output(command, env=os.environ | {"no_proxy": "*"})
    assert json.loads(printed) == {
        **dict.fromkeys(("live", "ready", "model ready"), True),
        "other ready": False,
        **{form: [2, 3, 4] for form in ("typed", "raw", "listed")},
    }
