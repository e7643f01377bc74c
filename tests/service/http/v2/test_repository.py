"""Metadata, configuration, statistics, loading and unloading, with Triton's client."""

import json

import numpy as np
import onnx
import pytest
from tritonclient.http import InferRequestedOutput

from tests.service.harness import adder, ended, eventually, expect, parse, refused, running
from tests.service.triton_client import connect, failing, tensor

UNTUNED = json.dumps({"backend": "onnxruntime", "parameters": {"tuning": {"string_value": "off"}}})


@pytest.fixture(scope="module")
def client(service):
    with connect(service) as connected:
        yield connected


def added(client, name, version=""):
    result = client.infer(name, [tensor("x", np.zeros(3, np.int64))], version)
    return result.as_numpy("y")[0], result.get_response()["model_version"]


def states(client, name):
    index = client.get_model_repository_index()
    return {entry["version"]: entry["state"] for entry in index if entry["name"] == name}


def test_the_server_describes_itself(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert not client.is_model_ready("absent")
    metadata = client.get_server_metadata()
    assert metadata["name"] == "fuseline"
    assert {"binary_tensor_data", "model_repository", "statistics"} < set(metadata["extensions"])


def test_a_model_with_a_data_file_is_loaded_and_described(service, client, tmp_path):
    model = onnx.load_from_string(
        parse("g (float[n, 4] x) => (float[n, 2] y) { y = MatMul(x, w) }")
    )
    weights = np.arange(8, dtype=np.float32).reshape(4, 2)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    files = {f"file:1/{file.name}": file.read_bytes() for file in tmp_path.iterdir()}
    client.load_model("product", config=UNTUNED, files=files)

    assert client.get_model_metadata("product") == {
        "name": "product",
        "versions": ["1"],
        "platform": "onnxruntime_onnx",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, 2]}],
    }
    config = client.get_model_config("product")
    assert config["max_batch_size"] > 0
    assert config["output"] == [{"name": "y", "data_type": "TYPE_FP32", "dims": [2]}]
    client.load_model("product", config=json.dumps(config))
    assert states(client, "product") == {"1": "READY"}

    # gRPC's client writes sizes as strings, and leaves out what is false or empty.
    as_over_grpc = {"name": "x", "data_type": "TYPE_FP32", "dims": ["4"]}
    config |= {"input": [as_over_grpc], "output": [as_over_grpc | {"name": "y", "dims": ["2"]}]}
    client.load_model("product", config=json.dumps(config))
    config |= {"input": [{"name": "x", "dims": [4]}], "output": [{"name": "y", "dims": [2]}]}
    owner = {"owner": {"string_value": "search"}}
    config["parameters"] = owner | json.loads(UNTUNED)["parameters"]
    client.load_model("product", config=json.dumps(config))
    assert client.get_model_config("product")["parameters"] == owner
    assert states(client, "product") == {"1": "READY"}

    x = np.ones((3, 4), np.float32)
    for _ in range(2):
        assert (client.infer("product", [tensor("x", x)]).as_numpy("y") == x @ weights).all()
    service.answer("product", {"x": x[:1]})
    with failing(400):
        client.infer("product", [tensor("x", x.T)])
    (stats,) = client.get_inference_statistics("product", "1")["model_stats"]
    assert stats in client.get_inference_statistics()["model_stats"]
    assert (stats["inference_count"], stats["execution_count"]) == (7, 3)
    batches = {each["batch_size"]: each["compute_infer"]["count"] for each in stats["batch_stats"]}
    assert batches == {1: 1, 3: 2}
    spans = stats["inference_stats"]
    assert (spans["success"]["count"], spans["fail"]["count"]) == (3, 1)
    assert spans["success"]["ns"] > spans["compute_infer"]["ns"] > 0

    client.load_model("product", config='{"max_batch_size": 0}')
    config = client.get_model_config("product", "2")
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (0, [-1, 4])
    best = client.infer("product", [tensor("x", x)], outputs=[InferRequestedOutput("y", True, 1)])
    assert best.as_numpy("y").tolist() == [[b"16.000000:1"]] * 3  # still one for each row


@pytest.mark.slow
def test_unloading_ends_the_workers_and_loses_nothing_even_across_a_restart(tmp_path):
    with running(tmp_path) as service, connect(service) as client:
        for amount in (10, 20):
            client.load_model("sum", config=UNTUNED, files={"file:1/model.onnx": adder(amount)})
        assert [added(client, "sum", v) for v in ("", "1")] == [(20, "2"), (10, "1")]
        assert client.get_model_metadata("sum")["versions"] == ["1", "2"]
        expect(service.http.patch("/models/sum", json={"default_version": 1}), 200)
        assert added(client, "sum", "2") == (20, "2")
        workers, files = service.children(), service.stored().keys()

        client.unload_model("sum")
        client.unload_model("absent")
        eventually(lambda: all(map(ended, workers)))
        assert service.stored().keys() == files
        assert states(client, "sum") == {"1": "UNAVAILABLE", "2": "UNAVAILABLE"}
        assert expect(service.http.post("/v2/repository/index", json={"ready": True}), 200) == []
        with failing(503, "unloaded"):
            added(client, "sum", "2")
        refused(service.infer("sum", {"x": [0]}), 503, "not_ready", "unloaded")

    with running(tmp_path) as service, connect(service) as client:
        assert service.get("/models/sum")["state"] == "unloaded"
        assert not client.is_model_ready("sum")
        client.load_model("sum")
        assert client.is_model_ready("sum")
        assert added(client, "sum") == (10, "1")
        client.unload_model("sum")
        client.load_model("sum", config=UNTUNED, files={"file:1/model.onnx": adder(10)})
        assert added(client, "sum") == (10, "1")


@pytest.mark.slow
def test_a_load_keeps_its_version_numbers_and_its_config_across_a_restart(tmp_path):
    config = json.loads(UNTUNED) | {
        "max_batch_size": 3,
        "version_policy": {"all": {}},
        "input": [{"name": "x", "dims": [1], "reshape": {"shape": []}}],
        "output": [{"name": "y", "dims": [1], "label_filename": "labels.txt"}],
        "instance_group": [{"count": 2, "kind": "KIND_CPU"}],
        "dynamic_batching": {"max_queue_delay_microseconds": 100},
    }
    files = {f"file:{n}/model.onnx": adder(n) for n in (1, 3)} | {"file:labels.txt": b"\xc3\xa9\n"}

    def best(client, version):
        x, y = tensor("x", np.zeros((1, 1), np.int64)), InferRequestedOutput("y", class_count=1)
        return client.infer("sum", [x], version, [y]).as_numpy("y")[0, 0].decode()

    with running(tmp_path) as service, connect(service) as client:
        for _ in range(2):  # a retry changes nothing
            client.load_model("sum", config=json.dumps(config), files=files)
            assert states(client, "sum") == {"1": "READY", "3": "READY"}
        with failing(400, "never used again", "'file:4/'"):
            client.load_model("sum", config=UNTUNED, files={"file:2/model.onnx": adder(2)})

    with running(tmp_path) as service, connect(service) as client:
        assert [best(client, version) for version in ("1", "")] == ["1:0:é", "3:0:é"]
        assert service.get("/models/sum")["workers"] == 2
        reported = client.get_model_config("sum")
        first_only = reported | {"version_policy": {"specific": {"versions": [1]}}}
        client.load_model("sum", config=json.dumps(first_only))
        assert states(client, "sum") == {"1": "READY", "3": "UNAVAILABLE"}
        assert best(client, "") == "1:0:é"
        with failing(404, "version_policy"):
            best(client, "3")
        client.load_model("sum", config=json.dumps(reported))
        assert best(client, "") == "3:0:é"
        client.load_model("sum", config=UNTUNED, files={"file:8/model.onnx": adder(3)})
        assert added(client, "sum") == (3, "8")


@pytest.mark.parametrize(
    ("config", "path", "words"),
    [
        ({"max_batchsize": 8}, "1/model.onnx", "max_batchsize"),
        ({"sequence_batching": {}}, "1/model.onnx", "no sequences"),
        ({"ensemble_scheduling": {}}, "1/model.onnx", "no ensembles"),
        ({"input": [{"name": "z"}], "max_batch_size": 0}, "1/model.onnx", "input 'z'"),
        ({"backend": "python"}, "1/model.onnx", "only ONNX"),
        ({"name": "other"}, "1/model.onnx", "'name'"),
        ({"parameters": {"tunning": {"string_value": "1"}}}, "1/model.onnx", "mean 'tuning'"),
        ({"parameters": {"tuning": "off"}}, "1/model.onnx", "string_value"),
        ([], "1/model.onnx", "JSON object"),
        ({}, "model.onnx", "a version's folder"),
        ({}, "1/model.py", "no 'file:1/model.onnx'"),
        ({"version_policy": {"specific": {"versions": [1]}}}, "5/model.onnx", "version 1"),
    ],
)
def test_a_load_that_would_not_be_obeyed_is_refused(client, config, path, words):
    with failing(400, words):
        client.load_model("unwanted", config=json.dumps(config), files={f"file:{path}": adder(1)})
    assert states(client, "unwanted") == {}


def test_a_bad_load_is_refused(service, client):
    with failing(404, "no model 'unwanted'"):
        client.load_model("unwanted")
    with failing(400, "'..'"):
        client.load_model("unwanted", files={"file:1/model.onnx": adder(1), "file:1/../x": b"x"})
    for parameters, words in (({"file:1/model.onnx": "?"}, "base64"), ([], "malformed")):
        path, body = "/v2/repository/models/unwanted/load", {"parameters": parameters}
        refused(service.http.post(path, json=body), 400, "invalid_request", words)


def test_the_dims_of_an_optional_input_lose_only_a_batch_axis(service):
    model = onnx.load_from_string(
        parse("g (float[n, 48] x, float[48] bias) => (float[n, 48] y) { y = Add(x, bias) }")
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(48, np.float32), "bias"))
    service.serve("biased", model.SerializeToString())
    config = service.get("/v2/models/biased/config")
    assert config["max_batch_size"] > 0
    inputs = {each["name"]: (each["dims"], each["optional"]) for each in config["input"]}
    assert inputs == {"x": ([48], False), "bias": ([48], True)}
