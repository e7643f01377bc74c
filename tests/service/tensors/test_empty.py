"""Empty tensors whose other axes are long, through both APIs."""

import json

import numpy as np
import pytest

from fuseline_planner.contract.signature import Port, Signature
from fuseline_service.api.checks import check_inputs
from tests.service.harness import expect, parse, refused

RELU = parse("g (float[n, s, k] x) => (float[n, s, k] y) { y = Relu(x) }")


@pytest.fixture(scope="module", params=["/infer", "/v2 as JSON", "/v2 as bytes"])
def send(request, service):
    assert service.upload("empty-relu", RELU).is_success

    def post(shape):
        if request.param == "/infer":
            return service.infer("empty-relu", {"x": {"shape": shape, "data": []}})
        as_bytes = request.param == "/v2 as bytes"
        content = {"parameters": {"binary_data_size": 0}} if as_bytes else {"data": []}
        body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": shape} | content]})
        return service.http.post("/v2/models/empty-relu/infer", content=body)

    return post


@pytest.mark.parametrize("shape", [[10**9, 1, 0], [0, 10**9, 1], [10**5, 0, 10**5]])
def test_huge_sizes_beside_a_zero_are_refused(send, shape):
    refused(send(shape), 400, "invalid_input", "'x' is empty", str(shape), "16,777,216")


@pytest.mark.parametrize("shape", [[2, 0, 64], [0, 3, 4], [2**15, 512, 0], [2**24, 0, 1]])
def test_any_other_empty_tensor_takes_one_run(service, send, shape):
    def runs():
        return service.get("/v2/models/empty-relu/stats")["model_stats"][0]["execution_count"]

    before, outputs = runs(), expect(send(shape), 200)["outputs"]
    (output,) = outputs.values() if isinstance(outputs, dict) else outputs
    assert (output["shape"], output["data"]) == (shape, [])
    assert runs() == before + 1


def test_an_empty_batch_is_taken_whatever_sizes_the_model_fixes():
    images = Port(name="x", datatype="FP32", shape=("n", 3, 4096, 4096))
    given = {"x": np.empty((0, 3, 4096, 4096), np.float32)}
    signature = Signature(inputs=(images,), outputs=())
    assert check_inputs(signature, given, lambda name, value, datatype: value)["x"] is given["x"]
