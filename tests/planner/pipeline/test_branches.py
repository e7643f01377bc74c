"""A model with an If on an input flag."""

import numpy as np
import onnx
import pytest

from fuseline_planner.contract.errors import InvalidSample
from fuseline_planner.pipeline import branches
from tests.planner.building import MemoryCache, Workshop, normal, outcomes, parse

WEIGHT_BYTES = 96 * 96 * 4
TWO_WAYS = """
(float[n, 96] x, float[n, 96] extra, FLAG) => (float[n, 96] y, float[n, 96] before) {
    before = MatMul(x, first)
    CONDITION
    chosen = If(condition) <
        then_branch = a () => (float[n, 96] t) { s = Add(before, extra)  t = MatMul(s, shared) },
        else_branch = b () => (float[n, 96] e) { e = MatMul(before, shared) }>
    y = Relu(chosen)
}
"""


def two_ways(flag="bool[1] flag", condition="condition = Identity(flag)"):
    text = TWO_WAYS.replace("FLAG", flag).replace("CONDITION", condition)
    return parse(text, first=normal(96, 96, seed=1), shared=normal(96, 96, seed=2))


def request(flag, rows=3):
    return {"x": normal(rows, 96), "extra": normal(rows, 96, seed=1), "flag": np.array(flag)}


@pytest.mark.parametrize(
    ("flag", "condition", "values"),
    [
        ("bool[1] flag", "condition = Identity(flag)", ([True], [False])),
        ("bool flag", "condition = Not(flag)", (True, False)),
        ("int64[1] flag", "condition = Cast<to = 9>(flag)", ([256], [0])),
    ],
)
def test_both_branches_are_planned_over_one_copy_of_the_weights(tmp_path, flag, condition, values):
    shop = Workshop(tmp_path, two_ways(flag, condition))
    plan = shop.build().plan
    products = [part for part in plan.partitions if part.engine == "linear_epilogue"]
    assert [part.state for part in products] == ["applied"] * 4
    assert [part.note.split()[-1] for part in products] == ["true", "true", "false", "false"]
    assert (plan.verification.scope, plan.counts.fallback) == ("model", 0)
    assert plan.work_share > 0.99
    assert (shop.output / "model.onnx.data").stat().st_size < 2.1 * WEIGHT_BYTES
    for value in values:
        assert shop.error(request(value)) < 1e-5


def test_an_input_that_a_branch_does_not_read_may_be_a_placeholder(tmp_path):
    shop = Workshop(tmp_path, two_ways())
    placeholder = request([False]) | {"extra": np.zeros((0, 96), np.float32)}
    assert shop.build(samples=[placeholder]).plan.verification.scope == "model"
    assert shop.error(placeholder) < 1e-5


def test_each_branch_is_verified_on_its_own_samples(tmp_path):
    plan = (
        Workshop(tmp_path, two_ways()).build(samples=[request([False], 5), request([True], 9)]).plan
    )
    assert [shapes["x"][0] for shapes in plan.verification.shapes] == [9, 5]


def test_a_sample_that_can_not_run_is_named_by_its_own_number(tmp_path):
    unequal = request([True]) | {"extra": normal(2, 96)}
    with pytest.raises(InvalidSample, match="sample 2"):
        Workshop(tmp_path, two_ways()).build(samples=[request([False]), unequal])


def test_both_branches_come_from_the_plan_cache(tmp_path):
    shop, cache = Workshop(tmp_path, two_ways()), MemoryCache()
    assert [shop.build(cache=cache).plan_cached for _ in range(2)] == [False, True]


def test_branches_that_are_joined_wrongly_do_not_serve(tmp_path, monkeypatch):
    honest = branches.joined
    monkeypatch.setattr(branches, "joined", lambda model, flag, a, b: honest(model, flag, b, a))
    shop = Workshop(tmp_path, two_ways())
    assert "applied" not in (found := outcomes(shop.build().plan))
    assert "mismatch" in found
    assert shop.error(request([True])) < 1e-5


def test_the_file_itself_serves_where_no_kernel_does(tmp_path):
    shop = Workshop(tmp_path, model := two_ways())
    shop.build(disabled_engines=["linear_epilogue"])
    assert len(onnx.load(shop.output / "model.onnx").graph.node) == len(model.graph.node)


@pytest.mark.parametrize(
    ("kind", "last", "opset"),
    [
        ("seq(map(int64, float))", "ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>", 18),
        ("seq(float[n, 2])", "SequenceConstruct", 12),
    ],
)
def test_an_output_that_no_if_can_give_leaves_the_if_closed(tmp_path, kind, last, opset):
    text = f"""
    (float[n, 64] x, bool flag) => ({kind} y) {{
        scores = MatMul(x, w)
        chosen = If(flag) <then_branch = a () => (float[n, 2] t) {{ t = Softmax(scores) }},
                           else_branch = b () => (float[n, 2] e) {{ e = Neg(scores) }}>
        y = {last}(chosen)
    }}"""
    shop = Workshop(tmp_path, parse(text, opset, w=normal(64, 2)))
    assert outcomes(shop.build().plan) == ["applied"]


def test_a_flag_that_is_a_string_leaves_the_if_closed(tmp_path):
    shop = Workshop(tmp_path, two_ways("string flag", "condition = Cast<to = 9>(flag)"))
    assert outcomes(shop.build().plan) == ["applied"]
    assert shop.error(request(np.array("0", object))) < 1e-5


def test_a_made_up_request_that_the_source_fails_is_not_blamed_on_a_sample(tmp_path):
    text = """
    (float[n, 64] x, float[m] other, bool flag) => (float[k, 64] y) <int64[2] rows = {1, 64}> {
        row = Reshape(other, rows)
        y = If(flag) <then_branch = a () => (float[n, 64] t) { t = MatMul(x, w) },
                      else_branch = b () => (float[1, 64] e) { e = MatMul(row, w) }>
    }"""
    shop = Workshop(tmp_path, parse(text, w=normal(64, 64)))
    assert outcomes(shop.build().plan) == ["applied"] * 2
    assert shop.error({"x": normal(3, 64), "other": normal(64), "flag": np.array(True)}) < 1e-5


def test_branches_may_hold_weights_constants_and_further_ifs_on_the_flag(tmp_path):
    text = """
    (float[n, 64] x, bool flag) => (float[n, 64] y, float[m] z, float[n, 64] x) {
        y, z = If(flag) <
            then_branch = a () => (float[n, 64] t, float[2] c) <float[2] c = {1, 2}> {
                t = If(flag) <then_branch = aa () => (float[n, 64] tt) { tt = MatMul(x, own) },
                              else_branch = ab () => (float[n, 64] te) { te = Neg(x) }>
            },
            else_branch = b () => (float[n, 64] e, float[1] d) <float[1] d = {3}> {
                e = MatMul(x, own)
            }>
    }"""
    model = parse(text)
    for seed, body in enumerate(model.graph.node[0].attribute):
        body.g.initializer.append(onnx.numpy_helper.from_array(normal(64, 64, seed=seed), "own"))
    shop = Workshop(tmp_path, model)
    assert outcomes(shop.build().plan) == ["applied"] * 2
    for flag in (True, False):
        assert shop.error({"x": normal(3, 64), "flag": np.array(flag)}) < 1e-5
