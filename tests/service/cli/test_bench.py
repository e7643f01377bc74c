"""`fuseline bench`. No test here expects either side to be the faster."""

# ruff: noqa: F811 (a fixture is imported, and then named as an argument)

import json

import numpy as np
import pytest

from fuseline_kernels.cpu.backend import CpuBackend
from fuseline_planner.contract.errors import InvalidInput
from fuseline_planner.contract.options import Options
from fuseline_planner.pipeline.build import build
from fuseline_planner.tuning.benchmark import Benchmark, case_timing
from fuseline_planner.tuning.timing import PairedTimes, Times
from fuseline_service.cli import planning
from tests.planner.building import FIXTURES
from tests.service.command_line import fails_with, fuseline, rows, succeeded  # noqa: F401
from tests.service.harness import UNTUNED, encoder, parse, tokens

QUICKLY = "--options", json.dumps(UNTUNED)


def benchmark(folder, model):
    (folder / "source.onnx").write_bytes(model)
    return Benchmark(folder / "source.onnx", CpuBackend(), Options(**UNTUNED), threads=1)


def compared(ours, model, shapes):
    output = model.parent / "built"
    plan = build(model, output, backend=CpuBackend(), options=Options(**UNTUNED), threads=1).plan
    return ours.run(ours.prepare(shapes, []), plan, output / "model.onnx", lambda stage: None)


def test_each_shape_and_sample_is_a_case_and_other_inputs_follow(fuseline):
    np.savez("real.npz", **tokens([4, 2, 3]))
    cases = "--shape", "input_ids=2x9", "--shape", "input_ids=1x5", "--sample", "real.npz"
    found = json.loads(succeeded(fuseline("bench", "encoder.onnx", *cases, *QUICKLY, "--json")))
    assert found["counts"]["applied"] > 0
    for case, shape in zip(found["cases"], ([2, 9], [1, 5], [3, 4]), strict=True):
        assert case["shapes"] == {"input_ids": shape, "attention_mask": shape}
        assert case["answers"] == "agree"
        assert 0 < case["relative_error"] < found["tolerance"] == 1e-4
        assert case["stock_error"] < 1e-4
        stock, planned = case["timing"]["stock"], case["timing"]["planned"]
        assert 0 < planned["best_ms"] <= planned["median_ms"]
        ratio = stock["best_ms"] / planned["best_ms"]
        assert case["timing"]["speedup"] == pytest.approx(ratio, rel=0.02)  # each is rounded


@pytest.mark.slow
def test_with_no_shapes_it_takes_a_small_and_a_large_one(fuseline):
    text = succeeded(fuseline("bench", "encoder.onnx", *QUICKLY))
    assert text.count("The answers agree") == text.count("times stock's speed") == 2
    assert rows(text).count(["best", "ms", "median", "ms", "noise", "error"]) == 2


@pytest.mark.slow
def test_at_int8_both_sides_are_held_to_the_files_weights_with_no_rounding(fuseline):
    model, options = FIXTURES / "published/minilm.int8.onnx", UNTUNED | {"precision": "int8"}
    flags = "--shape", "input_ids=2x30", "--options", json.dumps(options), "--json"
    (case,) = json.loads(succeeded(fuseline("bench", str(model), *flags)))["cases"]
    assert (case["answers"], case["note"]) == ("agree", None)
    assert 1e-4 < case["relative_error"] < 8e-2
    assert 1e-4 < case["stock_error"] < 1
    assert case["timing"]["speedup"] > 0


def test_a_model_that_answers_differently_is_not_timed_and_fails(fuseline, tmp_path, monkeypatch):
    ours = benchmark(tmp_path, encoder(seed=1))
    found = compared(ours, tmp_path / "encoder.onnx", [{"input_ids": [2, 9]}])
    assert [(case.answers, case.timing) for case in found.cases] == [("differ", None)]
    # A real build would never hand over such a model, so the command is given this finding.
    monkeypatch.setattr(planning, "bench_file", lambda *_: found)
    result = fuseline("bench", "encoder.onnx")
    assert result.returncode == 3
    assert "The answers DIFFER" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("graph", "shapes", "answers"),
    [
        ("(float[n] x) => (float[n] y) { y = RandomNormalLike(x) }", {"x": [9]}, "agree|unsure"),
        ("(string[n] x) => (string[n] y) { y = Identity(x) }", {"x": [3]}, "agree"),
        ("(float x) => (float y) { y = Neg(x) }", {"x": []}, "agree"),
        ("() => (float y) { y = Constant<value = float {1}>() }", {}, "agree"),
    ],
    ids=["random", "strings", "a scalar", "no inputs"],
)
def test_an_unusual_model_is_timed_with_no_false_alarm(tmp_path, graph, shapes, answers):
    ours = benchmark(tmp_path, parse(f"g {graph}"))
    [case] = compared(ours, tmp_path / "source.onnx", [shapes] if shapes else []).cases
    assert case.answers in answers.split("|")
    assert case.timing.rounds > 1


@pytest.mark.parametrize(
    ("stock", "planned", "verdict"),
    [
        ([10, 10.1] * 4, [5, 5.1] * 4, "faster"),
        ([5, 5.1] * 4, [10, 10.1] * 4, "slower"),
        ([10, 14] * 4, [8, 12] * 4, "unclear"),  # each is further from itself than from the other
        ([10, 10], [5, 5], "unclear"),  # two rounds can be won by luck
    ],
)
def test_a_winner_is_named_only_beyond_the_noise(stock, planned, verdict):
    assert case_timing(PairedTimes(Times(tuple(planned)), Times(tuple(stock)))).verdict == verdict


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"z": [1]}, "no input 'z'; the model has a, b"),
        ({"a": [3]}, r"has the shape \[n, 4\], not \[3\]"),
        ({"a": [3, 5]}, r"has the shape \[n, 4\], not \[3, 5\]"),
        ({"a": [999_999_999, 4]}, "too large"),
        ({"a": [3, 4], "b": [2, 4]}, r"can't run a \[3, 4\], b \[2, 4\]"),
        ({"a": [3, 4], "b": [1, 4]}, "break what a plan assumes"),
    ],
)
def test_a_shape_that_does_not_fit_is_named_before_any_build(tmp_path, shapes, words):
    model = parse("g (float[n, 4] a, float[n, 4] b) => (float[n, 4] y) { y = Add(a, b) }")
    with pytest.raises(InvalidInput, match=words):
        benchmark(tmp_path, model).prepare([shapes], [])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--shape", "8x128"], "as in input_ids=8x128"),
        (["--shape", "input_ids=8,128"], "as in input_ids=8x128"),
        pytest.param(["--shape", "input=8x128"], "no input 'input'", marks=pytest.mark.slow),
        (["--target", "sm_90"], "use cpu, cuda or cuda:N"),
    ],
)
def test_a_mistake_in_bench_is_a_sentence(fuseline, arguments, words):
    fails_with(fuseline("bench", "encoder.onnx", *arguments), words)


def test_a_bf16_model_that_onnx_runtime_can_not_load_is_compared_with_its_widened_source(tmp_path):
    ours = benchmark(tmp_path, (FIXTURES / "published/minilm.bf16.onnx").read_bytes())
    [case] = compared(ours, tmp_path / "source.onnx", [{"input_ids": [2, 9]}]).cases
    assert (case.answers, case.timing.rounds >= 6) == ("agree", True)
