"""Each spelling of a quantised product or table, on our kernels, against ONNX Runtime's own."""

import ml_dtypes
import numpy as np
import pytest

from fuseline_kernels import targets
from fuseline_kernels.problems.quantisation import Grid
from fuseline_kernels.problems.weight_formats import IntegerFormat
from fuseline_planner.contract.errors import InvalidOptions
from fuseline_planner.loading.load import load_model
from fuseline_planner.lowering.lower import lower
from fuseline_planner.pipeline.recognition import recognise
from tests.planner.building import FIXTURES, Workshop, outcomes, save
from tests.planner.nets import Net
from tests.planner.quantising import (
    FLOAT,
    MS,
    by_block,
    dynamic,
    grid,
    quantised_rows,
    rounded,
    static,
    stored,
    weight,
)
from tests.planner.unverified import Unverified, checked

DEPTH, WIDTH = 32, 24
INT4, UINT4 = ml_dtypes.int4, ml_dtypes.uint4


def tokens(net, width=DEPTH):
    return net.input("x", "batch", "seq", width)


def one_product(net, *outputs):
    """Its problem, once one kernel of ours has given ORT's results alone."""
    plan = checked(net, *outputs)
    assert (plan.engines, plan.left, plan.near_misses) == ({"linear_epilogue": 1}, set(), ())
    return plan.problem("linear_epilogue")


def declined(plan):
    """The operators of the model with no kernel of ours."""
    return [node.op_type for node in lower(plan.graph, targets.select("cpu"), {}).graph]


def weight_bytes(model):
    return sum(value.const_value.nbytes for value in model.graph.initializers.values())


@pytest.mark.parametrize("scales", [(), (WIDTH,)], ids=["by tensor", "by column"])
@pytest.mark.parametrize(
    ("dtype", "zero_point"),
    [(np.int8, False), (np.int8, True), (np.uint8, True), (np.uint8, False)],
)
def test_a_dynamic_product_takes_its_bias_and_activation(dtype, zero_point, scales):
    net = Net(11)
    how = {"dtype": dtype, "scales": scales, "zero_point": zero_point}
    product = dynamic(net, quantised_rows(net, tokens(net)), DEPTH, WIDTH, **how)
    problem = one_product(net, net.gelu(product + net.weight(WIDTH)))
    assert (problem.row_rounding, problem.has_bias, problem.activation) == (
        "by_tensor",
        True,
        "gelu",
    )
    assert (problem.integers.bits, problem.integers.block) == (8, DEPTH)


@pytest.mark.parametrize("operator", ["DynamicQuantizeMatMul", "MatMulIntegerToFloat"])
def test_a_fused_dynamic_product_is_read_and_can_be_put_back(operator):
    net = Net()
    x, bias = tokens(net), net.weight(WIDTH)
    b, b_scale, b_zero = stored(net, DEPTH, WIDTH, scales=(WIDTH,))
    if operator == "DynamicQuantizeMatMul":
        y = net.DynamicQuantizeMatMul(x, b, b_scale, b_zero, bias, **MS)
    else:
        a, a_scale, a_zero = quantised_rows(net, x)
        y = net.MatMulIntegerToFloat(a, b, a_scale, b_scale, a_zero, b_zero, bias, **MS)
    # This fused node can be expanded only if the shape of the product is known.
    y = net.SkipLayerNormalization(y, y, net.weight(WIDTH), **MS)
    plan = checked(net, y)
    assert (plan.engines, plan.left) == ({"linear_epilogue": 1, "residual_norm": 1}, set())
    assert declined(plan)[-2:] == [operator, "SkipLayerNormalization"]


def test_quantised_attention_is_a_projection_and_an_attention():
    net = Net(12)
    a, a_scale, a_zero = quantised_rows(net, tokens(net))
    b, b_scale, b_zero = stored(net, DEPTH, 3 * DEPTH)
    mask = net.input("mask", "batch", "seq", dtype=np.int32)
    operands = [a, b, net.weight(3 * DEPTH), a_scale, b_scale, mask, a_zero, b_zero]
    plan = checked(net, net.QAttention(*operands, num_heads=4, **MS))
    assert plan.engines == {"qkv_projection": 1, "attention": 1}
    assert declined(plan) == ["DynamicQuantizeLinear", "QAttention"]


def test_products_join_only_where_their_rows_and_formats_agree():
    net = Net()
    x = tokens(net)
    rows = quantised_rows(net, x)
    alike = [dynamic(net, rows, DEPTH, WIDTH, zero_point=given) for given in (False, True)]
    plan = checked(net, *alike, by_block(net, x, DEPTH, WIDTH), x @ net.weight(DEPTH, WIDTH))
    assert plan.engines == {"qkv_projection": 1, "linear_epilogue": 2}
    assert plan.problem("qkv_projection").integers == IntegerFormat(8, DEPTH, "integer")


@pytest.mark.parametrize("spelling", ["dynamic", "by block"])
def test_a_gated_product_may_be_split_from_one_weight(spelling):
    net = Net()
    x = tokens(net)
    if spelling == "dynamic":
        both = dynamic(net, quantised_rows(net, x), DEPTH, 2 * WIDTH, scales=(2 * WIDTH,))
    else:
        both = by_block(net, x, DEPTH, 2 * WIDTH, block=16, zeros="packed")
    plan = checked(net, net.silu(both.cut(2, WIDTH)) * both.cut(2, 0, WIDTH))
    assert (plan.engines, plan.left) == ({"gated_ffn": 1}, set())


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_static_product_rounds_its_rows_and_its_result(dtype):
    net = Net()
    x = rounded(net, tokens(net), 0.015625, dtype=dtype)  # some of the rows saturate
    product = x @ weight(net, DEPTH, WIDTH, dtype=dtype, scales=(WIDTH,))
    problem = one_product(net, rounded(net, product, 0.03125, -7) + net.weight(WIDTH))
    assert problem.row_rounding == Grid(0.015625, -131, 124)
    assert problem.product_grids == (Grid(0.03125, -121, 134),)


@pytest.mark.parametrize("dtype", [np.int8, INT4])
def test_microsofts_own_roundings_are_read_as_the_standard_ones(dtype):
    net = Net(17)
    x = net.DequantizeLinear(net.QuantizeLinear(tokens(net), *grid(0.25), **MS), *grid(0.25), **MS)
    b = net.DequantizeLinear(*stored(net, DEPTH, WIDTH, dtype=dtype, scales=(WIDTH,)), **MS)
    problem = one_product(net, x @ b)
    assert problem.row_rounding == Grid(0.25, -131, 124)
    assert problem.integers == IntegerFormat(4 if dtype == INT4 else 8, DEPTH, "integer")


def test_a_static_gemm_may_have_a_transposed_weight_and_an_integer_bias():
    net = Net()
    b = net.DequantizeLinear(*stored(net, WIDTH, DEPTH, scales=(WIDTH,)), axis=0)
    bias = net.DequantizeLinear(net.rng.integers(-999, 999, WIDTH, np.int32), FLOAT(1e-3))
    x = rounded(net, net.input("x", "batch", DEPTH), 0.03)
    problem = one_product(net, net.Gemm(x, b, bias, transB=1, alpha=0.5))
    assert problem.has_bias
    assert isinstance(problem.row_rounding, Grid)


def test_a_float_weight_that_the_file_rounds_is_stored_as_integers():
    net = Net()
    product = rounded(net, tokens(net), 0.03) @ rounded(net, net.weight(DEPTH, WIDTH), 0.004)
    assert one_product(net, product).integers == IntegerFormat(8, DEPTH, "integer")


@pytest.mark.parametrize("operator", ["QLinearMatMul", "QGemm"])
def test_a_product_of_integers_is_read_and_can_be_put_back(operator):
    net = Net()
    before, after = grid(0.03, dtype=np.uint8), grid(0.02, dtype=np.uint8)
    operands = [net.QuantizeLinear(net.input("x", "batch", DEPTH), *before), *before]
    operands += stored(net, DEPTH, WIDTH, dtype=np.uint8)
    if operator == "QGemm":
        y = net.QGemm(*operands, net.rng.integers(-999, 999, WIDTH, np.int32), *after, **MS)
    else:
        y = net.QLinearMatMul(*operands, *after)
    plan = checked(net, net.DequantizeLinear(y, *after))
    assert plan.left == set()
    assert isinstance(plan.problem("linear_epilogue").row_rounding, Grid)
    assert declined(plan) == ["QuantizeLinear", operator, "DequantizeLinear"]


def test_rows_that_come_as_integers_are_multiplied_as_integers(tmp_path):
    net = Net()
    x = net.input("x", "batch", DEPTH, dtype=np.uint8)
    rows = net.DequantizeLinear(x, *grid(0.03125, dtype=np.uint8))
    plan = checked(net, rows @ weight(net, DEPTH, WIDTH))
    assert outcomes(Workshop(tmp_path, plan.path).build().plan) == ["applied"]
    assert plan.problem("linear_epilogue").row_rounding == Grid(0.03125, -131, 124)


def static_attention(net, between=lambda scores: scores):
    x = tokens(net)
    q, k, v = (static(net, x, DEPTH, DEPTH).reshape(0, 0, 4, 8) for _ in range(3))
    q = rounded(net, q.transpose(0, 2, 1, 3) * 0.6, 0.015)
    k = rounded(net, k.transpose(0, 2, 3, 1) * 0.6, 0.015)
    scores = between(rounded(net, q @ k, 0.04) + net.input("bias", "batch", 1, 1, "seq"))
    shares = rounded(net, net.Softmax(scores), 1 / 255, -128)
    return shares @ rounded(net, v.transpose(0, 2, 1, 3), 0.025)


def test_static_attention_rounds_its_scores_and_probabilities():
    net = Net()
    plan = checked(net, static_attention(net))
    assert plan.engines == {"qkv_projection": 1, "elementwise": 3, "attention": 1}
    assert plan.left == set()
    problem = plan.problem("attention")
    assert (problem.score_grid.lowest, problem.probability_grid.highest) == (-131, 255)


def test_a_query_that_sees_no_key_gets_zeros_once_its_probabilities_are_rounded():
    net = Net()
    plan = Unverified(net.model(static_attention(net)))
    bias = np.zeros((2, 1, 1, 11), FLOAT)
    bias[1] = -np.inf
    assert plan.agrees({"bias": bias}).engines["attention"] == 1
    (result,) = plan.planned.run(plan.feeds() | {"bias": bias}).values()
    np.testing.assert_array_equal(result[1], 0)


def test_scores_that_are_rounded_after_their_mask_are_a_near_miss():
    net = Net()
    plan = checked(net, static_attention(net, lambda scores: rounded(net, scores, 0.05)))
    assert "it rounds the scores after a scale or a mask" in plan.misses("attention")
    assert plan.engines["qkv_projection"] == 1


@pytest.mark.parametrize(
    ("bits", "block", "depth", "zeros"),
    [
        (4, 32, 64, None),
        (4, 16, 48, "packed"),  # an odd number of blocks
        (4, 32, 40, "packed"),  # the last block is short
        (4, 128, 40, None),
        (4, 16, 32, "float"),
        (8, 32, 64, None),
        (8, 16, 40, "packed"),
    ],
)
def test_a_product_by_block(bits, block, depth, zeros):
    net = Net()
    more = (None, net.weight(WIDTH))
    y = by_block(net, tokens(net, depth), depth, WIDTH, bits, block, zeros, more)
    plan = Unverified(net.model(net.Relu(y)))
    problem = plan.problem("linear_epilogue")
    kind = {None: "none", "packed": "integer", "float": "float"}[zeros]
    assert problem.integers == IntegerFormat(bits, min(block, depth), kind)
    assert (problem.row_rounding, problem.has_bias, plan.agrees().left) == (None, True, set())
    assert declined(plan) == ["MatMulNBits", "Relu"]


@pytest.mark.parametrize(("level", "rounding"), [(1, None), (3, None), (4, "by_block")])
def test_only_accuracy_level_4_lets_rows_be_rounded(level, rounding):
    net = Net()
    plan = Unverified(net.model(by_block(net, tokens(net), DEPTH, WIDTH, accuracy_level=level)))
    assert plan.problem("linear_epilogue").row_rounding == rounding
    # These rows lie on their own grid, so it makes no difference who rounds them, or how.
    x = net.rng.integers(-127, 128, (2, 11, DEPTH)).astype(FLOAT)
    x[..., 0] = 127
    plan.agrees({"x": x})


@pytest.mark.parametrize("dtype", [INT4, UINT4, np.int8])
def test_a_weight_may_be_dequantised_by_block(dtype):
    net = Net(21)
    parts = stored(net, 40, WIDTH, dtype=dtype, scales=(3, WIDTH))
    problem = one_product(
        net, tokens(net, 40) @ net.DequantizeLinear(*parts, axis=0, block_size=16)
    )
    assert problem.integers == IntegerFormat(8 if dtype == np.int8 else 4, 16, "integer")


def test_a_half_precision_product_by_block_keeps_its_integers():
    net = Net()
    x = net.input("x", "batch", DEPTH, dtype=np.float16)
    packed = net.rng.integers(0, 256, (WIDTH, 1, 16), np.uint8)
    scales = net.rng.uniform(0.01, 0.1, WIDTH).astype(np.float16)
    y = net.MatMulNBits(x, packed, scales, K=DEPTH, N=WIDTH, bits=4, block_size=32, **MS)
    plan = Unverified(net.model(net.Relu(y).cast(FLOAT))).agrees(tolerance=np.finfo(np.float16).eps)
    assert plan.problem("linear_epilogue").integers == IntegerFormat(4, 32)


NEAR_MISSES = {
    "no kernel supports weights of 2 bits": lambda net, x: by_block(net, x, DEPTH, WIDTH, bits=2),
    "no kernel supports its g_idx": lambda net, x: by_block(
        net, x, DEPTH, WIDTH, block=16, more=[np.arange(DEPTH, dtype=np.int32) % 2]
    ),
    "no kernel supports weights of the type int16": lambda net, x: (
        x @ weight(net, DEPTH, WIDTH, dtype=np.int16)
    ),
    "needs its first operand from DynamicQuantizeLinear": lambda net, x: net.MatMulInteger(
        net.Abs(x * 20.0).cast(np.uint8), stored(net, DEPTH, WIDTH)[0]
    ).cast(FLOAT),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_format_that_no_kernel_has_is_a_near_miss(reason):
    net = Net(21)
    plan = checked(net, NEAR_MISSES[reason](net, tokens(net)))
    assert reason in plan.misses("linear_epilogue")
    assert not any(getattr(c.problem, "integers", None) for p in plan.applied for c in p.calls)


@pytest.mark.parametrize(("opset", "domain"), [(21, {}), (17, MS)])
def test_activations_of_16_bits_are_a_near_miss_and_cost_nothing_else(opset, domain):
    net, fine = Net(opset), grid(1 / 4096, dtype=np.int16)
    x = net.DequantizeLinear(net.QuantizeLinear(tokens(net), *fine, **domain), *fine, **domain)
    plan = checked(net, x @ weight(net, DEPTH, WIDTH))
    assert "no kernel supports activations of the type int16" in plan.misses("linear_epilogue")
    assert plan.engines == {"linear_epilogue": 1}
    assert plan.independence.batching.enabled


def ids(net):
    return net.input("ids", "batch", "seq", dtype=np.int64)


@pytest.mark.parametrize(("axis", "scales"), [(1, ()), (0, (64,)), (1, (DEPTH,))])
def test_only_the_rows_that_are_picked_from_a_table_are_dequantised(axis, scales):
    net = Net()
    table = net.DequantizeLinear(*stored(net, 64, DEPTH, scales=scales), axis=axis)
    plan = checked(net, net.Gather(table, ids(net)))
    assert weight_bytes(plan.lowered) < 1.25 * 64 * DEPTH
    dequantised = (node for node in plan.lowered.graph if node.op_type == "DequantizeLinear")
    assert not any(node.inputs[0].is_initializer() for node in dequantised)


@pytest.mark.parametrize("zero_point", [False, True])
@pytest.mark.parametrize(("dtype", "bits"), [(np.uint8, 4), (np.uint8, 8), (INT4, 4), (UINT4, 4)])
def test_a_table_by_block_stays_narrow(dtype, bits, zero_point):
    net, in_one = Net(21), 8 // bits if dtype == np.uint8 else 1
    table = stored(net, 64, 48 // in_one, dtype=dtype)[0]
    zeros = stored(net, 64, -(-3 // in_one), dtype=dtype)[0] if zero_point else None
    given = {"bits": bits} if dtype == np.uint8 else {}
    operands = [table, ids(net), net.weight(64, 3), zeros]
    rows = net.GatherBlockQuantized(*operands, block_size=16, quantize_axis=1, **given, **MS)
    plan = checked(net, net.SkipLayerNormalization(rows, rows, net.weight(48), **MS))
    assert (plan.engines["residual_norm"], plan.near_misses) == (1, ())
    assert weight_bytes(plan.lowered) < 64 * 48 * bits / 8 + 1500
    assert declined(plan) == ["GatherBlockQuantized", "SkipLayerNormalization"]


@pytest.mark.parametrize("spelling", ["pairs", "operators"])
def test_what_lies_between_quantised_convolutions_is_left_as_it_is(spelling):
    net, numbers = Net(), grid(0.05, dtype=np.uint8)
    x = net.QuantizeLinear(net.input("x", "batch", 4, 6, 6), *numbers)

    def apply(op_type, *operands, **attributes):
        if spelling == "operators":
            flat = (part for operand in operands for part in operand)
            return getattr(net, f"QLinear{op_type}")(*flat, *numbers, **attributes), *numbers
        floats = (net.DequantizeLinear(*operand) for operand in operands)
        return net.QuantizeLinear(getattr(net, op_type)(*floats), *numbers), *numbers

    image = apply("Conv", (x, *numbers), stored(net, 4, 4, 1, 1))
    gated = apply("Mul", image, apply("Sigmoid", image, **MS), **MS)
    image = apply("Conv", apply("Add", gated, image, **MS), stored(net, 4, 4, 1, 1))
    pooled = net.DequantizeLinear(*apply("GlobalAveragePool", image, **MS))
    plan = checked(net, net.Flatten(pooled) @ net.weight(4, 8))
    assert plan.engines == {"linear_epilogue": 1}
    left = [node.op_type for node in plan.lowered.graph]
    assert sorted(left[:-1]) == sorted(node.op_type for node in net.nodes[:-2])
    assert plan.independence.batching.enabled


PUBLISHED = ["minilm.int8", "minilm.O2_int8", "minilm.static", "minilm.q4"]
PUBLISHED += ["smollm.int8", "smollm.genai"]


def published(name):
    return FIXTURES / "published" / f"{name}.onnx"


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_file_is_fused_whole(name, target):
    graph, found = recognise(load_model(published(name)), target)
    assert not (graph.defects or found.near_misses)
    left = {n.op_type for part in found.partitions if not part.calls for n in part.nodes}
    assert not left if target == "cuda" else not left & {"MatMulInteger", "MatMulNBits", "Softmax"}
    calls = (call for part in found.partitions for call in part.calls)
    assert all(getattr(call.problem, "integers", True) for call in calls)


def test_both_layers_of_the_genai_file_lead_to_its_logits():
    graph, found = recognise(load_model(published("smollm.genai")))
    head = graph.model.graph.outputs[0].producer()
    assert "final_norm" in head.inputs[0].name
    assert [part.engine for part in found.partitions].count("attention") == 2


@pytest.mark.parametrize("name", ["minilm.int8", "minilm.O2_int8"])
def test_one_scale_for_all_rows_rules_out_batching(name):
    batching = Unverified(published(name)).independence.batching
    assert not batching.enabled
    assert "quantises by the range of its whole input" in batching.reason


@pytest.mark.parametrize("name", ["minilm.static", "minilm.q4"])
def test_a_file_with_fixed_scales_keeps_batching_and_can_skip_padding(name):
    plan = Unverified(published(name), padding="skip")
    assert plan.independence.batching.enabled
    assert plan.independence.packing
    plan.agrees({"token_type_ids": np.zeros((7, 7), np.int64)})


def test_one_scale_for_all_tokens_rules_out_skipping_padding():
    with pytest.raises(InvalidOptions, match="quantises by the range of its whole input"):
        Unverified(published("minilm.int8"), padding="skip")


@pytest.mark.parametrize("opset", [11, 20])
def test_without_its_roundings_a_file_is_a_float_model_with_integer_weights(tmp_path, opset):
    net = Net(opset)
    hidden = dynamic(net, quantised_rows(net, tokens(net)), DEPTH, WIDTH, scales=(WIDTH,))
    path = save(tmp_path, net.model(static(net, net.Relu(hidden), WIDTH, 8)))
    graph, found = recognise(load_model(path), rounds_activations=False)
    assert not any("QuantizeLinear" in node.op_type for node in graph.model.graph)
    problems = [call.problem for part in found.partitions for call in part.calls]
    assert [(p.integers.bits, p.row_rounding, p.product_grids) for p in problems] == [
        (8, None, ())
    ] * 2
