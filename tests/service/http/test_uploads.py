import io
import json

import numpy as np
import onnx
import pytest

from tests.service.harness import (
    ROOT,
    UNTUNED,
    adder,
    encoder,
    error_against_source,
    expect,
    refused,
    tokens,
)

MINILM = (ROOT / "tests/fixtures/minilm.dynamo.onnx").read_bytes()
BATCH = tokens([7, 3, 5])


@pytest.fixture(scope="module")
def minilm(service):
    return service.serve("minilm", MINILM)


def test_an_export_is_planned_described_and_served(service, minilm):
    assert minilm["state"] == "ready"
    assert (minilm["version"], minilm["device"], minilm["plan_cached"]) == (1, "cpu", False)
    assert minilm["inputs"][0] == {
        "name": "input_ids",
        "datatype": "INT64",
        "shape": ["batch", "seq"],
    }
    assert minilm["counts"]["applied"] > 0
    assert minilm["counts"]["unexpected_fallback"] == 0
    assert service.get("/models/minilm") == minilm
    assert minilm in service.get("/models")["models"]
    assert error_against_source(service.answer("minilm", BATCH), MINILM, BATCH) < 1e-4


def test_the_plan_the_stats_and_the_metrics_agree(service, minilm):
    plan = service.get("/models/minilm/plan")
    assert (plan["graph_hash"], plan["counts"]) == (minilm["graph_hash"], minilm["counts"])
    applied = service.metric("fuseline_plan_partitions", model="minilm", state="applied")
    assert applied == plan["counts"]["applied"]
    stats, models = service.get("/stats"), service.get("/models")["models"]
    serving = [model for model in models if model["default_version"]]
    assert stats["counts"]["applied"] == sum(model["counts"]["applied"] for model in serving)
    misses = service.metric("fuseline_plan_cache_requests_total", result="miss")
    assert stats["plan_cache"]["misses"] == misses > 0
    assert service.metric("fuseline_device_info", requested="cpu", actual="cpu") == 1


def test_the_same_upload_gives_the_current_version_back(service, minilm):
    assert expect(service.upload("minilm", MINILM), 200) == {**minilm, "plan_cached": True}


def test_the_same_file_as_a_raw_body_under_another_name_is_a_cache_hit(service, minilm):
    hits = service.metric("fuseline_plan_cache_requests_total", result="hit")
    query = {"name": "raw", "options": json.dumps(UNTUNED)}
    twin = expect(service.http.post("/models", params=query, content=MINILM), 201)
    assert twin["plan_cached"]
    assert service.metric("fuseline_plan_cache_requests_total", result="hit") == hits + 1
    assert np.array_equal(service.answer("raw", BATCH), service.answer("minilm", BATCH))


def test_the_name_defaults_to_the_stem_of_the_file(service, minilm):
    parts = {"model": ("Stem.v2.onnx", MINILM), "options": (None, json.dumps(UNTUNED))}
    assert expect(service.http.post("/models", files=parts), 201)["name"] == "Stem.v2"


def test_other_weights_and_node_names_hit_the_plan_cache_and_give_their_own_answers(
    service, minilm
):
    copy, random = onnx.load_from_string(MINILM), np.random.default_rng(1)
    for weight in copy.graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT and len(weight.dims) == 2:
            array = onnx.numpy_helper.to_array(weight)
            tuned = array * random.uniform(0.5, 1.5, array.shape).astype(np.float32)
            weight.CopyFrom(onnx.numpy_helper.from_array(tuned, weight.name))
    for number, node in enumerate(copy.graph.node):
        node.name = f"renamed{number}"
    served = service.serve("fine-tuned", copy.SerializeToString())
    assert served["plan_cached"]
    assert served["graph_hash"] == minilm["graph_hash"]
    answer = service.answer("fine-tuned", BATCH)
    assert error_against_source(answer, copy.SerializeToString(), BATCH) < 1e-4
    assert error_against_source(answer, MINILM, BATCH) > 1e-2


@pytest.mark.slow
def test_another_epsilon_misses_the_plan_cache(service, minilm):
    copy = onnx.load_from_string(MINILM)
    next(a for node in copy.graph.node for a in node.attribute if a.name == "epsilon").f = 1e-3
    served = service.serve("epsilon", copy.SerializeToString())
    assert not served["plan_cached"]
    assert served["graph_hash"] != minilm["graph_hash"]


@pytest.mark.slow
def test_another_policy_misses_the_plan_cache_and_its_fallbacks_are_counted(service, minilm):
    options = {**UNTUNED, "disabled_engines": ["attention"]}
    served = service.serve("policy", MINILM, options=options)
    assert not served["plan_cached"]
    labels = {"model": "policy", "engine": "attention", "code": "policy"}
    declined = service.metric("fuseline_plan_fallbacks", unexpected="false", **labels)
    assert declined > 0
    assert {"engine": "attention", "code": "policy", "count": declined} in service.get("/stats")[
        "fallbacks"
    ]
    service.answer("policy", BATCH), service.answer("policy", BATCH)
    assert service.metric("fuseline_fallback_executions_total", **labels) == 2 * declined


def test_a_token_past_the_vocabulary_is_the_clients_error_and_no_fallback(service, minilm):
    response = service.infer("minilm", {"input_ids": [[10**6]], "attention_mask": [[1]]})
    refused(response, 400, "invalid_input", "input_ids")
    assert service.metric("fuseline_runtime_fallbacks_total", model="minilm") == 0


def test_a_request_that_breaks_the_plans_assumptions_is_served_by_the_source(service, tmp_path):
    location = "weights/all.bin"
    (tmp_path / "weights").mkdir()
    path = tmp_path / "model.onnx"
    onnx.save(onnx.load_from_string(encoder()), path, save_as_external_data=True, location=location)
    service.serve("split", path.read_bytes(), data={location: (tmp_path / location).read_bytes()})
    assert error_against_source(service.answer("split", BATCH), encoder(), BATCH) < 1e-4
    assert service.metric("fuseline_runtime_fallbacks_total", model="split") == 0

    # One mask for all rows: the source broadcasts it, though both axes are called `batch`.
    shared = {**BATCH, "attention_mask": BATCH["attention_mask"][1:2]}
    assert error_against_source(service.answer("split", shared), encoder(), shared) < 1e-4
    assert service.metric("fuseline_runtime_fallbacks_total", model="split", code="guard") == 1

    refused(service.upload("split", path.read_bytes()), 422, "missing_data", location)


def test_samples_are_what_the_model_is_verified_on(service):
    archive = io.BytesIO()
    np.savez(archive, **tokens([9, 2]))
    text = json.dumps(
        {"input_ids": [[1, 2, 3]], "attention_mask": {"shape": [1, 3], "data": [1, 1, 0]}}
    )
    service.serve("sampled", encoder(seed=1), samples=[archive.getvalue(), text])
    shapes = service.get("/models/sampled/plan")["verification"]["shapes"]
    assert [shape["input_ids"] for shape in shapes] == [[2, 9], [1, 3]]


def test_a_failed_upload_changes_nothing(service, minilm):
    before = service.stored()
    response = service.upload("minilm", b"<html>Not found</html>")
    refused(response, 422, "invalid_model", "ONNX")
    assert str(service.data) not in response.text
    refused(service.upload("minilm", MINILM, samples=["[1"]), 400, "invalid_sample", "sample 1")
    assert service.stored() == before
    assert service.get("/models/minilm") == minilm
    assert error_against_source(service.answer("minilm", BATCH), MINILM, BATCH) < 1e-4


@pytest.mark.parametrize("name", ["../up", "a/b", ".hidden", "two words", "é", "x" * 129, "a\nb"])
def test_a_name_must_follow_the_pattern(service, name):
    refused(service.upload(name, adder(0)), 400, "invalid_name", "letters, digits")


@pytest.mark.parametrize("location", ["../out.bin", "a/../../out.bin", "/out.bin", "..\\out", "."])
def test_a_data_files_name_must_stay_inside_the_upload(service, location):
    response = service.upload("escape", adder(0), data={location: b"x"})
    refused(response, 400, "invalid_request", "relative path")


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([("name", (None, "m"))], "no 'model' part"),
        ([("modle", ("m.onnx", b""))], "did you mean 'model'"),
        ([("model", ("m.onnx", b"")), ("model", ("n.onnx", b""))], "2 'model' parts"),
        ([("model", ("m.onnx", b"")), ("data", (None, "w.bin"))], "file name"),
        ([("model", ("m.onnx", b"")), ("data", ("w", b"1")), ("data", ("./w", b"2"))], "both"),
        ([("model", ("m.onnx", b"")), ("data", ("w", b"1")), ("data", ("w/x", b"2"))], "folder"),
        ([("model", ("m.onnx", b"")), ("options", (None, "{tuning: off}"))], "not valid JSON"),
    ],
)
def test_a_malformed_form_is_refused_with_its_cause(service, parts, words):
    refused(service.http.post("/models", files=parts), 400, "invalid_request", words)


def test_a_truncated_form_is_not_taken_for_a_whole_one(service):
    body = b'--b\r\nContent-Disposition: form-data; name="model"; filename="m.onnx"\r\n\r\nhalf'
    headers = {"content-type": "multipart/form-data; boundary=b"}
    response = service.http.post("/models", content=body, headers=headers)
    refused(response, 400, "invalid_request", "closing boundary")


def test_misspelled_options_and_parameters_are_not_ignored(service):
    response = service.upload("m", adder(0), options={"tunning": "off"})
    refused(response, 400, "invalid_options", "did you mean 'tuning'")
    refused(service.upload("m", adder(0), activte="false"), 400, "invalid_request", "'activte'")
    refused(service.http.post("/models", content=adder(0)), 400, "invalid_name", "?name=")
