"""Data files, and what a build says of a model, in a real service."""

import base64
import json
import sys

import numpy as np
import onnx
import pytest

from benchmarks.cpu.contender import peak_bytes
from tests.planner.loading.test_data_files import external
from tests.service.harness import UNTUNED, adder, expect, parse, refused, running


def summing(*locations):
    """Adds to `x` the three floats that each file holds."""
    names = [f"w{number}" for number in range(len(locations))]
    text = f"g (float[3] x) => (float[3] y) {{ y = Sum(x, {', '.join(names)}) }}"
    model = onnx.load_from_string(parse(text))
    for name, location in zip(names, locations, strict=True):
        model.graph.initializer.append(external(location, name, offset=0))
    return model.SerializeToString()


def floats(value):
    return np.full(3, value, np.float32).tobytes()


def load(service, name, files):
    parameters = {f"file:1/{path}": base64.b64encode(x).decode() for path, x in files.items()}
    options = {key: {"string_value": value} for key, value in UNTUNED.items()}
    parameters["config"] = json.dumps({"parameters": options})
    return service.http.post(f"/v2/repository/models/{name}/load", json={"parameters": parameters})


@pytest.mark.slow
def test_two_models_may_call_their_data_the_same_and_a_third_can_not_borrow_it(service):
    model = summing("model.onnx.data", "sub/folder/w")
    service.serve("same-a", model, data={"model.onnx.data": floats(1), "sub/folder/w": floats(2)})
    files = {"model.onnx": model, "model.onnx.data": floats(10), "sub/folder/w": floats(20)}
    expect(load(service, "same-b", files), 200)
    assert service.answer("same-a", {"x": [0, 1, 2]}).tolist() == [3, 4, 5]
    assert service.answer("same-b", {"x": [0, 1, 2]}).tolist() == [30, 31, 32]
    response = load(service, "same-c", {"model.onnx": model})
    refused(response, 422, "missing_data", "'model.onnx.data' is missing, with 1 more")


@pytest.mark.slow
def test_a_location_can_not_reach_the_store(service):
    for location in ("../../../store/format.json", str(service.data / "store/format.json")):
        response = load(service, "reach", {"model.onnx": summing(location)})
        refused(response, 422, "invalid_model", "outside the model's folder")
        assert str(service.data) not in response.text


def test_a_data_file_may_not_lie_folders_deep_without_end(service):
    response = service.upload("deep", adder(0), data={"a/" * 33 + "w": b""})
    refused(response, 400, "invalid_request", "32 folders")


def test_orts_refusal_shows_no_path_and_a_name_in_it_stays_text(service):
    model = onnx.load_from_string(parse("g (float[2] x) => (float[2] y) { y = Add(x, x, x) }"))
    model.graph.node[0].name = "/layer.0/Add\x1b[2J\nERROR forged"
    response = service.upload("names", model.SerializeToString())
    refused(response, 422, "unsupported_model", r"/layer.0/Add\x1b[2J")
    message = response.json()["error"]
    assert message.isprintable()
    for private in (str(service.data), "scratch", sys.prefix, "site-packages", "onnxruntime_src"):
        assert private not in message
    assert "\nERROR forged" not in service.log.read_text()


@pytest.mark.slow
def test_2500_data_files_are_served_with_1024_descriptors(tmp_path):
    command = ("sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", sys.executable, "-m")
    data = {f"weights/{number}": floats(number) for number in range(2500)}
    with running(tmp_path, command=(*command, "fuseline_service")) as service:
        service.serve("many", summing(*data), data=data)
        assert service.answer("many", {"x": [0, 0, 0]}).tolist() == [sum(range(2500))] * 3


@pytest.mark.slow
def test_an_upload_does_not_pass_through_the_services_memory_whole(tmp_path):
    with (tmp_path / "large").open("wb+") as large, running(tmp_path) as service:
        large.truncate(256 << 20)
        before = peak_bytes(service.process.pid)
        refused(service.upload("large", b"", data={"w": large}), 422, "invalid_model", "empty")
        large.seek(0)
        response = service.http.post("/models?name=large", content=large)
        refused(response, 422, "invalid_model", "not an ONNX model")
        assert peak_bytes(service.process.pid) - before < 32 << 20
