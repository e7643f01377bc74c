"""Half-precision files on a CPU: narrow weights, and sums in fp32."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from fuseline_planner.loading.load import load_model
from fuseline_planner.rewriting.widening import can_widen
from tests.planner.building import Workshop, normal, outcomes, parse, save

TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
EMBEDDER = """
(int64[batch, seq] ids, T[batch, seq, 96] extra) => (T[batch, seq, 192] y) {
    rows = Gather(table, ids)
    x = Add(rows, extra)
    product = MatMul(x, w)
    biased = Add(product, b)
    y = Relu(biased)
}
"""


def embedder(name):
    shapes = {"table": (500, 96), "w": (96, 192), "b": (192,)}
    weights = {key: normal(*shape).astype(TYPES[name]) for key, shape in shapes.items()}
    feeds = {"ids": np.arange(10).reshape(2, 5), "extra": normal(2, 5, 96).astype(TYPES[name])}
    return parse(EMBEDDER.replace("T[", f"{name}["), **weights), weights, feeds


def rounded_once(weights, feeds):
    table, w, b = (weights[name].astype(float) for name in ("table", "w", "b"))
    exact = np.maximum((table[feeds["ids"]] + feeds["extra"].astype(float)) @ w + b, 0)
    return exact.astype(feeds["extra"].dtype)


@pytest.mark.parametrize("name", TYPES)
def test_weights_stay_narrow_and_only_the_result_is_rounded(tmp_path, name):
    model, weights, feeds = embedder(name)
    shop = Workshop(tmp_path, model)
    plan = shop.build().plan
    assert "applied" in outcomes(plan)
    assert (plan.counts.fallback, plan.verification.scope) == (0, "model")
    stored = sum(weight.nbytes for weight in weights.values())
    assert (shop.output / "model.onnx.data").stat().st_size < 1.02 * stored

    result, expected = shop.runner().run(feeds), rounded_once(weights, feeds)
    assert result.fallback is None
    assert result.outputs["y"].dtype == expected.dtype
    assert np.mean(result.outputs["y"] == expected) > 0.99  # a sum on a tie may round either way


def test_a_bf16_file_that_onnx_runtime_can_not_load_has_a_source_to_fall_back_to(tmp_path):
    model, weights, feeds = embedder("bfloat16")
    shop = Workshop(tmp_path, model)
    shop.build()
    result = shop.runner(our_kernels=False).run(feeds)
    assert np.mean(result.outputs["y"] == rounded_once(weights, feeds)) > 0.99


def test_the_file_itself_serves_where_no_kernel_does(tmp_path):
    model, _, _ = embedder("float16")
    shop = Workshop(tmp_path, model)
    shop.build(disabled_engines=["linear_epilogue", "elementwise"])
    served = onnx.load(shop.output / "model.onnx").graph.node
    assert [node.op_type for node in served] == [node.op_type for node in model.graph.node]


def test_a_scaled_weight_is_kept_in_fp32_since_narrowing_it_would_round(tmp_path):
    text = "(float16[n, 64] x) => (float16[n, 64] y) { y = Gemm<alpha = 0.3>(x, w) }"
    shop = Workshop(tmp_path, parse(text, w=normal(64, 64).astype(np.float16)))
    assert outcomes(shop.build().plan) == ["applied"]
    assert (shop.output / "model.onnx.data").stat().st_size >= 64 * 64 * 4


def test_control_flow_is_widened_with_the_rest(tmp_path):
    text = """
    (float16[n, 32] x) => (float16[n, 32] y, float16[1] z) <float16 zero = {0}> {
        product = MatMul(x, w)
        total = ReduceSum<keepdims = 0>(product)
        positive = Greater(total, zero)
        y, z = If(positive) <
            then_branch = a () => (float16[n, 32] t, float16[1] one) <float16[1] one = {15360}> {
                t = MatMul(product, w)
            },
            else_branch = b () => (float16[n, 32] e, float16[1] two) {
                e = Neg(product)
                two = Constant<value = float16[1] {16384}>()
            }>
    }"""
    shop = Workshop(tmp_path, parse(text, w=normal(32, 32).astype(np.float16)))
    assert outcomes(shop.build().plan) == ["applied"]
    x = normal(3, 32).astype(np.float16)
    assert max(shop.error({"x": x}), shop.error({"x": -x})) < 2e-3


@pytest.mark.parametrize("narrow", [onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16])
def test_an_export_under_autocast_runs_on_our_kernels(tmp_path, narrow):
    text = f"""
    (float[n, 32] x) => (float[n, 32] y) {{
        narrow_x = Cast<to = {narrow}>(x)
        narrow_w = Cast<to = {narrow}>(w)
        product = MatMul(narrow_x, narrow_w)
        active = Relu(product)
        y = Cast<to = 1>(active)
    }}"""
    shop = Workshop(tmp_path, parse(text, w=(w := normal(32, 32))))
    plan = shop.build().plan
    assert (outcomes(plan), plan.verification.scope) == (["applied"], "model")
    x = normal(3, 32)
    result = shop.runner().run({"x": x})
    np.testing.assert_allclose(result.outputs["y"], np.maximum(x @ w, 0), atol=1e-5)


def test_a_cast_to_half_and_back_still_rounds(tmp_path):
    text = """
    (float[n, 32] x, float16[n, 32] h) => (float[n, 32] y, float16[n, 32] z) {
        narrow = Cast<to = 10>(x)
        y = Cast<to = 1>(narrow)
        z = MatMul(h, w)
    }"""
    shop = Workshop(tmp_path, parse(text, w=normal(32, 32).astype(np.float16)))
    assert outcomes(shop.build().plan) == ["applied"]
    x = normal(3, 32)
    outputs = shop.runner().run({"x": x, "h": x.astype(np.float16)}).outputs
    np.testing.assert_array_equal(outputs["y"], x.astype(np.float16))


def test_a_model_that_only_stores_its_weights_narrow_is_left_as_it_is_and_keeps_them_so(tmp_path):
    text = "(float[n, 96] x) => (float[n, 96] y) { wide = Cast<to = 1>(w)  y = MatMul(x, wide) }"
    model = parse(text, w=normal(96, 96).astype(np.float16))
    assert not can_widen(load_model(save(tmp_path, model)))
    shop = Workshop(tmp_path, model)
    assert outcomes(shop.build().plan) == ["applied"]
    assert (shop.output / "model.onnx.data").stat().st_size < 96 * 96 * 2.1
    assert shop.error({"x": normal(5, 96)}) < 1e-6
