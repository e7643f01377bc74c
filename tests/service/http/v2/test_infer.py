"""Inference by the Open Inference Protocol: with Triton's client, and with malformed bodies."""

import gzip
import json
import socket
import struct
import zlib

import numpy as np
import psutil
import pytest
from tritonclient.http import InferRequestedOutput

from tests.service.datatypes import EVERY_TYPE, VALUES, assert_same
from tests.service.harness import COUNTER, eventually, expect, parse, refused
from tests.service.triton_client import connect, failing, tensor

# As scikit-learn exports a classifier: labels, and a map of probabilities for each row.
CLASSIFIER = parse("""
    g (float[n, 2] x) => (string[n] label, seq(map(string, float)) probability, float[n, 3] score) {
        label, score = ai.onnx.ml.LinearClassifier<classlabels_strings = ["a", "b", "c"],
            coefficients = [1.0, 0.0, 0.0, 1.0, -1.0, -1.0], intercepts = [0.0, 0.0, 0.0]>(x)
        probability = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b", "c"]>(score)
    }
""")
POINTS = np.array([[2, 1], [-1, 0.5]], np.float32)


@pytest.fixture(scope="module")
def client(service):
    service.serve("every-type", EVERY_TYPE)
    service.serve("classifier", CLASSIFIER)
    service.serve("v2-counter", COUNTER)
    with connect(service) as connected:
        yield connected


@pytest.mark.parametrize("binary_in", [(True,), (False,), (True, False)])
@pytest.mark.parametrize("binary_out", [(True,), (False,), (False, True)])
def test_every_datatype_comes_back_bit_for_bit(client, binary_in, binary_out):
    inputs, outputs = [], []
    for i, (kind, array) in enumerate(VALUES.items()):
        inputs.append(tensor(f"in_{kind}", array, binary=binary_in[i % len(binary_in)]))
        outputs.insert(0, InferRequestedOutput(f"out_{kind}", binary_out[i % len(binary_out)]))
    result = client.infer("every-type", inputs, outputs=outputs, request_id="mine")
    assert_same(result, VALUES)
    header = result.get_response()
    assert [header[key] for key in ("model_name", "model_version", "id")] == [
        "every-type",
        "1",
        "mine",
    ]
    assert [(out["name"], "data" not in out) for out in header["outputs"]] == [
        (out.name(), out._binary) for out in outputs
    ]


def test_bfloat16_travels_as_binary(service, client):
    service.serve("bf16", parse("g (bfloat16[n] x) => (bfloat16[n] y) { y = Identity(x) }"))
    values = np.array([1.5, -(2.0**100), np.inf], np.float32)
    result = client.infer("bf16", [tensor("x", values, datatype="BF16")])
    assert result.as_numpy("y").tolist() == values.tolist()


def test_empty_tensors_go_through(client):
    result = client.infer("every-type", [tensor(f"in_{k}", a[:0]) for k, a in VALUES.items()])
    assert [out["shape"] for out in result.get_response()["outputs"]] == [[0]] * len(VALUES)


@pytest.mark.parametrize("coding", [None, "gzip", "deflate"])
@pytest.mark.parametrize("size", [5, 700_000])
def test_bodies_are_compressed_both_ways(client, coding, size):
    values = VALUES | {"float": np.random.default_rng(0).random(size, np.float32)}
    values["int64"] = np.zeros(size, np.int64)
    result = client.infer(
        "every-type",
        [tensor(f"in_{kind}", array) for kind, array in values.items()],
        request_compression_algorithm=coding,
        response_compression_algorithm=coding,
    )
    assert_same(result, values)


@pytest.mark.parametrize(
    ("accepted", "coding"),
    [("gzip, br", "gzip"), ("gzip;q=0.5, deflate", "deflate"), ("gzip;q=0", None), ("br", None)],
)
def test_the_response_has_the_coding_that_the_client_prefers(service, client, accepted, coding):
    body = {"inputs": [{"name": "steps", "datatype": "INT64", "shape": [], "data": [3]}]}
    headers = {"Accept-Encoding": accepted}
    response = service.http.post("/v2/models/v2-counter/infer", json=body, headers=headers)
    assert response.headers.get("content-encoding") == coding
    assert response.json()["outputs"] == [
        {"name": "total", "datatype": "FP32", "shape": [], "data": [3]}
    ]


@pytest.mark.parametrize("binary", [True, False])
def test_classification_gives_the_best_scores_of_each_row(client, binary):
    outputs = [InferRequestedOutput("score", binary, class_count=2)]
    best = client.infer("classifier", [tensor("x", POINTS)], outputs=outputs).as_numpy("score")
    assert best.astype(str).tolist() == [["2.000000:0", "1.000000:1"], ["0.500000:1", "0.500000:2"]]


def test_classification_orders_integers_over_their_whole_range_and_refuses_text(client):
    inputs = [tensor(f"in_{kind}", array) for kind, array in VALUES.items()]
    outputs = [InferRequestedOutput(f"out_{k}", class_count=9) for k in ("int8", "uint8")]
    result = client.infer("every-type", inputs, outputs=outputs)
    assert result.as_numpy("out_int8").tolist() == [b"127:2", b"1:1", b"-128:0"]
    assert result.as_numpy("out_uint8").tolist() == [b"255:2", b"1:1", b"0:0"]
    with failing(400, "classification needs numbers"):
        client.infer("every-type", inputs, outputs=[InferRequestedOutput("out_string", True, 1)])


def test_a_classifiers_maps_come_by_infer_and_its_tensors_by_both(service, client):
    outputs = expect(service.infer("classifier", {"x": POINTS}), 200)["outputs"]
    assert outputs["label"]["data"] == ["a", "b"]
    assert outputs["probability"] == {
        "datatype": "SEQUENCE",
        "shape": None,
        "data": [{"a": 2, "b": 1, "c": -3}, {"a": -1, "b": 0.5, "c": 0.5}],
    }
    inputs = [tensor("x", POINTS)]
    answered = client.infer("classifier", inputs).get_response()["outputs"]
    listed = client.get_model_metadata("classifier")["outputs"]
    assert [out["name"] for out in answered] == [out["name"] for out in listed]
    assert [out["name"] for out in listed] == ["label", "score"]
    with failing(400, "'probability' is a SEQUENCE", "POST /infer"):
        client.infer("classifier", inputs, outputs=[InferRequestedOutput("probability")])


def test_the_client_is_told_what_is_wrong(client):
    good = [tensor("x", POINTS)]
    with failing(404, "did you mean 'classifier'"):
        client.infer("clasifier", good)
    for version in ("7", "latest"):
        with failing(404, version):
            client.infer("classifier", good, version)
    with failing(400, "FP32 in the model, not FP64"):
        client.infer("classifier", [tensor("x", POINTS.astype(float))])
    with failing(400, "[4]", "[n, 2]"):
        client.infer("classifier", [tensor("x", POINTS.ravel())])
    with failing(400, "twice"):
        client.infer("classifier", good * 2)
    with failing(504, "50 ms"):
        client.infer("v2-counter", [tensor("steps", np.array(2**62))], timeout=50_000)


def test_what_is_not_supported_is_refused(client):
    good = [tensor("x", POINTS)]
    with failing(400, "sequences are not supported"):
        client.infer("classifier", good, sequence_id=1, sequence_start=True)
    with failing(400, "'beam' is not supported"):
        client.infer("classifier", good, parameters={"beam": 4})
    with failing(400, "shared memory"):
        client.infer("classifier", [tensor("x", POINTS).set_shared_memory("region", 16)])
    (output := InferRequestedOutput("score")).set_shared_memory("region", 24)
    with failing(400, "shared memory"):
        client.infer("classifier", good, outputs=[output])
    with failing(400, "shared memory"):
        client.register_system_shared_memory("region", "/key", 16)
    with failing(400, "shared memory"):
        client.get_cuda_shared_memory_status()
    with failing(400, "tracing"):
        client.get_trace_settings("classifier")
    with failing(400, "logging"):
        client.update_log_settings({"log_verbose_level": 1})


def post_binary(service, kind, datatype, shape, raw, *, size=None, header_length=None):
    """The model's other inputs are sound."""
    inputs = [tensor(f"in_{k}", a, binary=False)._get_tensor() for k, a in VALUES.items()]
    inputs = [given for given in inputs if given["name"] != f"in_{kind}"]
    parameters = {"binary_data_size": len(raw) if size is None else size}
    inputs.append(
        {"name": f"in_{kind}", "datatype": datatype, "shape": shape, "parameters": parameters}
    )
    header = json.dumps({"inputs": inputs}).encode()
    length = header_length(len(header)) if header_length else len(header)
    headers = {} if length is None else {"Inference-Header-Content-Length": str(length)}
    return service.http.post("/v2/models/every-type/infer", content=header + raw, headers=headers)


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ({"size": 12}, "invalid_request", "only 8 bytes"),
        ({"size": 4}, "invalid_request", "4 bytes more"),
        ({"size": -8}, "invalid_request", "binary_data_size"),
        ({"header_length": lambda n: n - 3}, "invalid_request", "not valid JSON"),
        ({"header_length": lambda n: n + 3}, "invalid_request", "not valid JSON"),
        ({"header_length": lambda n: n + 9}, "invalid_request", "but the body has"),
        ({"header_length": lambda n: -1}, "invalid_request", "'-1'"),
        ({"header_length": lambda n: None}, "invalid_request", "has no Inference-Header"),
        ({"header_length": lambda n: 0}, "unsupported_feature", "raw binary"),
    ],
)
def test_a_body_whose_lengths_do_not_add_up_is_refused(service, client, fault, code, words):
    refused(post_binary(service, "float", "FP32", [2], bytes(8), **fault), 400, code, words)


@pytest.mark.parametrize(
    ("kind", "datatype", "shape", "raw", "words"),
    [
        ("float", "FP32", [3], bytes(8), "8 bytes, not 12"),
        ("float", "FP32", [2**62, 2**62], bytes(8), "8 bytes, not"),
        ("float", "FP32", [0, 2**62, 2**62], b"", "of the shape"),
        ("bool", "BOOL", [2], b"\1\2", "neither 0 nor 1"),
        ("string", "BYTES", [1], b"\1\0", "inside the 4-byte length"),
        ("string", "BYTES", [1], struct.pack("<I", 2**32 - 1) + b"a", "runs past the end"),
        ("string", "BYTES", [2**24], bytes(8), "holds 2 strings"),
        ("string", "BYTES", [1], bytes(8), "holds more strings"),
        ("string", "BYTES", [1], struct.pack("<I", 2) + b"\xff\xfe", "not UTF-8"),
    ],
)
def test_bytes_that_are_not_the_tensor_they_claim_are_refused(
    service, client, kind, datatype, shape, raw, words
):
    response = post_binary(service, kind, datatype, shape, raw)
    refused(response, 400, "invalid_input", f"'in_{kind}'", words)


@pytest.mark.parametrize("body", [b"", b"[]", b"{}", b'{"inputs": [], "\\ud800": 1}'])
def test_a_body_that_is_no_request_is_refused(service, client, body):
    refused(service.http.post("/v2/models/classifier/infer", content=body), 400, "invalid_request")


def test_a_body_may_come_in_chunks_with_no_length(service, client):
    x = {"name": "x", "datatype": "FP32", "shape": [50_000, 2], "data": [1, 2] * 50_000}
    body = json.dumps({"inputs": [x], "outputs": [{"name": "label"}]}).encode()
    response = service.http.post("/v2/models/classifier/infer", content=iter([body[:9], body[9:]]))
    assert expect(response, 200)["outputs"][0]["data"] == ["b"] * 50_000


def test_bad_compressed_bodies_are_refused(service, client):
    def post(body, coding="gzip"):
        headers = {"Content-Encoding": coding}
        return service.http.post("/v2/models/classifier/infer", content=body, headers=headers)

    sound = gzip.compress(b'{"inputs": []}')
    refused(post(sound), 400, "invalid_input", "lacks the input 'x'")
    refused(post(sound[:-5]), 400, "invalid_request", "cut short")
    refused(post(sound + b"!"), 400, "invalid_request", "more bytes follow")
    refused(post(sound, "deflate"), 400, "invalid_request", "not valid deflate")
    refused(post(sound, "br"), 400, "invalid_request", "use gzip or deflate")
    # After a full flush a block stands alone, so repeating it makes 16 GiB of zeros.
    stream = zlib.compressobj(wbits=31)
    start, block = (stream.compress(bytes(1 << 20)) + stream.flush(zlib.Z_FULL_FLUSH) for _ in "12")
    refused(post(start + block * (1 << 14)), 413, "request_too_large", "268,435,456 bytes")
    assert psutil.Process(service.process.pid).memory_info().rss < 1 << 30


def test_a_waiting_request_leaves_the_queue_when_its_client_does(service, client):
    def send(**parameters):
        steps = {"name": "steps", "datatype": "INT64", "shape": [], "data": [2**62]}
        body = json.dumps({"inputs": [steps], "parameters": parameters})
        connection = socket.create_connection(("127.0.0.1", service.http.base_url.port))
        head = f"POST /v2/models/v2-counter/infer HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        return connection

    def given_up():
        return service.metric("fuseline_requests_total", model="v2-counter", status="400")

    with send(timeout=3_000_000):
        with send():
            eventually(lambda: service.metric("fuseline_queue_depth", model="v2-counter") == 1)
        eventually(lambda: given_up() == 1)
        assert service.metric("fuseline_queue_depth", model="v2-counter") == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_request_as_people_type_it_gives_the_clean_one_s_result(service, client, encoding):
    def post(datatype, shape, encoding):
        given = {"name": "x", "datatype": datatype, "shape": shape, "data": [2, 1]}
        text = json.dumps({"inputs": [given]}, indent=1).replace("\n", "\r\n")
        return service.http.post("/v2/models/classifier/infer", content=text.encode(encoding))

    clean = expect(post("FP32", [1, 2], "utf-8"), 200)
    assert clean["outputs"][0]["data"] == ["a"]
    assert expect(post("fp32", [1.0, 2], encoding), 200) == clean
