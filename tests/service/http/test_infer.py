import json
import math
import re

import pytest

from tests.service.harness import expect, parse, refused

ECHO = parse("""
    g (int64[rows, 2] ids, float[n] real, uint64[k] big, string[s] text, bool[b] flag,
       float16[h] half, int8 small, float scale)
    => (int64[rows, 2] ids_out, float[n] real_out, uint64[k] big_out, string[s] text_out,
        bool[b] flag_out, float16[h] half_out, int8 small_out, seq(int64[rows, 2]) pair)
    <float scale = {1}> {
        ids_out = Identity(ids)    real_out = Mul(real, scale)    big_out = Identity(big)
        text_out = Identity(text)  flag_out = Identity(flag)      half_out = Identity(half)
        small_out = Identity(small)
        pair = SequenceConstruct(ids, ids)
    }
""")
CLEAN = {
    "ids": [[1, 2], [3, 4]],
    "real": [0.5],
    "big": [7],
    "text": ["a"],
    "flag": [True],
    "half": [0.25],
    "small": -3,
}


@pytest.fixture(scope="module")
def echo(service):
    service.serve("echo", ECHO)
    return lambda fields={}, **inputs: service.infer("echo", {**CLEAN, **inputs}, **fields)


def test_an_answer_has_flat_typed_outputs_and_timings(echo):
    body = expect(echo(), 200)
    assert (body["model"], body["version"]) == ("echo", 1)
    assert body["outputs"]["ids_out"] == {
        "datatype": "INT64",
        "shape": [2, 2],
        "data": [1, 2, 3, 4],
    }
    assert body["outputs"]["small_out"] == {"datatype": "INT8", "shape": [], "data": [-3]}
    assert body["outputs"]["pair"] == {
        "datatype": "SEQUENCE",
        "shape": None,
        "data": [CLEAN["ids"], CLEAN["ids"]],
    }
    assert body["timing"]["compute_ms"] > 0
    assert body["timing"]["queue_ms"] >= 0


@pytest.mark.parametrize(
    ("name", "given", "shape", "data"),
    [
        ("ids", [[2**63 - 1, -(2**63)]], [1, 2], [2**63 - 1, -(2**63)]),
        ("ids", [[2**53 + 1, 1.0]], [1, 2], [2**53 + 1, 1]),
        ("ids", {"shape": [1, 2], "data": [5, 6], "datatype": "int64"}, [1, 2], [5, 6]),
        ("ids", {"shape": [0, 2], "data": []}, [0, 2], []),
        ("big", [2**64 - 1, 1], [2], [2**64 - 1, 1]),
        ("real", [0.1, 3], [2], [0.1, 3.0]),
        ("real", [], [0], []),
        ("real", list(range(100_000)), [100_000], list(range(100_000))),
        ("text", ["", "naïve 🙂", "null"], [3], ["", "naïve 🙂", "null"]),
        ("flag", [1, 0, True], [3], [True, False, True]),
        ("half", [65504, -0.5], [2], [65504, -0.5]),
        ("small", {"shape": [], "data": [127]}, [], [127]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_values_come_back_exactly(echo, name, given, shape, data):
    output = expect(echo(**{name: given}), 200)["outputs"][f"{name}_out"]
    assert (output["shape"], output["data"]) == (shape, data)


def test_nan_and_infinities_travel_both_ways(echo):
    body = expect(echo(real=[math.nan, 1.5, -math.inf, "Infinity"]), 200)
    assert json.dumps(body["outputs"]["real_out"]["data"]) == "[NaN, 1.5, -Infinity, Infinity]"


def test_bfloat16_is_rounded_to_and_read_back(service):
    service.serve("brain", parse("g (bfloat16[n] x) => (bfloat16[n] y) { y = Identity(x) }"))
    assert service.answer("brain", {"x": [1.5, -256, 1.001]}).tolist() == [1.5, -256, 1]


def test_an_input_with_a_default_may_be_given_or_left_out(echo):
    assert expect(echo(), 200)["outputs"]["real_out"]["data"] == [0.5]
    assert expect(echo(scale=4), 200)["outputs"]["real_out"]["data"] == [2]


def test_only_the_outputs_asked_for_are_returned(echo):
    assert list(expect(echo({"outputs": ["big_out"]}), 200)["outputs"]) == ["big_out"]
    refused(echo({"outputs": ["big_ou"]}), 400, "invalid_input", "did you mean 'big_out'")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("headers", [{}, {"content-type": "application/x-www-form-urlencoded"}])
def test_a_body_is_read_whatever_its_encoding_and_content_type(service, echo, encoding, headers):
    text = json.dumps({"model": "echo", "inputs": CLEAN}, indent=1).replace("\n", "\r\n")
    response = service.http.post("/infer", content=text.encode(encoding), headers=headers)
    assert expect(response, 200)["outputs"] == expect(echo(), 200)["outputs"]


@pytest.mark.parametrize(
    ("name", "given", "words"),
    [
        ("idz", [[1, 2]], "did you mean 'ids'"),
        ("ids", [[1, 2], [3]], "ragged"),
        ("ids", [[1, 2], 3], "ragged"),
        ("ids", [[1, [2]]], "ragged"),
        ("ids", [[1, 2, 3]], "shape [1, 3], but the model takes [rows, 2]"),
        ("ids", [1, 2], "shape [2]"),
        ("ids", [], "empty tensor"),
        ("ids", [[1.5, 2]], "INT64, which can't hold 1.5"),
        ("ids", [[2**63, 0]], str(2**63)),
        ("ids", [[1e18, 0]], "exactly"),
        ("ids", [["1", 2]], '"1"'),
        ("ids", [[None, 2]], "null"),
        ("ids", {"shape": [2, 2], "data": [1]}, "1 values"),
        ("ids", {"shape": [-1, 2], "data": [1, 2]}, "not a list of sizes"),
        ("ids", {"shape": [0, 2**62, 2**62], "data": []}, "too large"),
        ("ids", {"data": [1, 2]}, '"shape"'),
        ("ids", {"shape": [1, 2], "data": [1, 2], "datatype": "FP32"}, "INT64 in the model"),
        ("big", [-1], "its range is 0 to"),
        ("small", 128, "-128 to 127"),
        ("real", [1e39], "1e+39"),
        ("real", [10**400], "FP32"),
        ("real", [{}], "{}"),
        ("half", [70000], "FP16"),
        ("flag", [2], "true, false"),
        ("text", [1], "strings"),
        ("text", ["\ud800"], "Unicode"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_wrong_input_is_refused_by_name(echo, name, given, words):
    refused(echo(**{name: given}), 400, "invalid_input", repr(name), words)


def test_missing_inputs_are_named(service, echo):
    refused(service.infer("echo", {"ids": [[1, 2]]}), 400, "invalid_input", "'real', 'big'")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("", "not valid JSON"),
        ('{"model": "echo",', "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        ("[]", "JSON object"),
        ('{"inputs": {}}', "'model' is missing"),
        ('{"model": "echo", "input": {}}', "did you mean 'inputs'"),
        ('{"model": "echo", "inputs": []}', "'inputs'"),
        ('{"model": "echo", "timeout_ms": 0}', "'timeout_ms'"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_malformed_request_is_refused_with_its_cause(service, body, words):
    refused(service.http.post("/infer", content=body), 400, "invalid_request", words)


def test_unknown_names_are_404_and_never_become_labels(service, echo):
    refused(service.infer("ecko", {}), 404, "model_not_found", "did you mean 'echo'")
    refused(echo({"version": 77}), 404, "version_not_found", "77")
    refused(service.http.get("/nowhere"), 404, "not_found", "/nowhere")
    refused(service.http.get("/infer"), 405, "method_not_allowed", "GET /infer")
    metrics = service.http.get("/metrics").text
    assert "ecko" not in metrics
    assert 'version="77"' not in metrics


def test_requests_are_counted_by_status(service, echo):
    def counts():
        return [
            service.metric("fuseline_requests_total", model="echo", version="1", status="200"),
            service.metric("fuseline_requests_total", model="echo", version="1", status="400"),
            service.metric("fuseline_compute_seconds_count", model="echo"),
        ]

    before = counts()
    echo(), echo(), echo(small=999)
    assert [new - old for new, old in zip(counts(), before, strict=True)] == [2, 1, 2]


def test_the_http_process_imports_no_model_library(service, echo):
    expect(echo(), 200)
    service.get("/models/echo/plan")
    imported = set(re.findall(r"^import time:.*\| +(\S+)", service.log.read_text(), re.MULTILINE))
    planner = {name.split(".")[1] for name in imported if name.startswith("fuseline_planner.")}
    assert planner == {"contract"}
    assert "fastapi" in imported
    assert not imported & {"onnx", "onnx_ir", "onnxruntime", "sympy", "triton"}
