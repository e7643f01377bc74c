"""Files as public tools write them, uploaded and asked over HTTP."""

import ml_dtypes
import numpy as np
import pytest

from tests.service.harness import ROOT, error_against_source, expect, parse, tokens

ENCODER_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def published(name):
    return (ROOT / f"tests/fixtures/published/{name}.onnx").read_bytes()


def serve(service, name):
    service.serve(name, published(name))
    assert service.get(f"/models/{name}/plan")["work_share"] > 0.9


def cache(layers, heads, length, *kinds):
    rng = np.random.default_rng(length)
    return {
        f"past_key_values.{layer}.{kind}{part}": rng.standard_normal((1, heads, length, 8), "f")
        for layer in range(layers)
        for kind in kinds or [""]
        for part in ("key", "value")
    }


def ask(service, name, inputs):
    """The error of the first output. Shapes are sent too, since a nested list can't be empty."""
    flat = {k: {"shape": v.shape, "data": v.ravel().tolist()} for k, v in inputs.items()}
    error = error_against_source(service.answer(name, flat), published(name), inputs)
    assert service.metric("fuseline_runtime_fallbacks_total", model=name) == 0
    return error


@pytest.mark.parametrize(("form", "tolerance"), [("optimum", 1e-4), ("O2", 1e-4), ("fp16", 1e-2)])
def test_an_encoder(service, form, tolerance):
    serve(service, f"minilm.{form}")
    assert ask(service, f"minilm.{form}", tokens([9, 4], ENCODER_INPUTS)) < tolerance


@pytest.mark.slow
def test_an_encoder_in_bf16_which_stock_onnx_runtime_can_not_load(service):
    serve(service, "minilm.bf16")
    inputs = tokens([9, 4], ENCODER_INPUTS)
    states = service.answer("minilm.bf16", inputs)
    np.testing.assert_array_equal(states.astype("f"), states.astype(ml_dtypes.bfloat16).astype("f"))
    assert error_against_source(states, published("minilm.optimum"), inputs) < 3e-2


@pytest.mark.slow
def test_a_bf16_request_that_breaks_an_assumption_is_served_by_the_widened_source(service):
    ports = "(bfloat16[n, 4] x, bfloat16[m, 4] z) => (bfloat16[n, 4] y)"
    service.serve("halves", parse(f"g {ports} {{ s = Add(x, z)  t = Mul(s, s)  y = Neg(t) }}"))
    answer = service.answer("halves", {"x": [[1] * 4, [2] * 4], "z": [[1] * 4]})
    assert answer.astype("f").tolist() == [[-4] * 4, [-9] * 4]
    assert service.metric("fuseline_runtime_fallbacks_total", model="halves") == 1


def test_a_decoder_with_and_without_a_past(service):
    serve(service, "smollm.optimum")
    for past, new in ((0, 6), (6, 1)):
        inputs = {
            "input_ids": tokens([new])["input_ids"],
            "attention_mask": np.ones((1, past + new), np.int64),
            "position_ids": np.arange(past, past + new)[None],
        }
        assert ask(service, "smollm.optimum", inputs | cache(2, 2, past)) < 1e-4


@pytest.mark.slow
def test_both_branches_of_a_merged_decoder(service):
    serve(service, "whisper_decoder.optimum")
    speech = np.random.default_rng(0).standard_normal((1, 20, 32), "f")
    # On its first step optimum sends a past of one position, which that branch does not read.
    for cached, new, past, heard in ((False, 4, 1, 1), (True, 1, 4, 20)):
        inputs = cache(2, 4, past, "decoder.") | cache(2, 4, heard, "encoder.")
        inputs |= {"input_ids": tokens([new])["input_ids"], "encoder_hidden_states": speech}
        inputs["use_cache_branch"] = np.array([cached])
        assert ask(service, "whisper_decoder.optimum", inputs) < 1e-4


def test_text_is_lowered_without_an_english_locale(service):
    lower = 'StringNormalizer<case_change_action = "LOWER">'
    service.serve("lower", parse(f"g (string[n] x) => (string[n] y) {{ y = {lower}(x) }}"))
    answer = expect(service.infer("lower", {"x": ["Red FOX", "ÉTÉ"]}), 200)
    assert answer["outputs"]["y"]["data"] == ["red fox", "été"]
