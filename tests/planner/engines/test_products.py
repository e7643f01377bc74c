"""linear_epilogue, qkv_projection and gated_ffn, which share one kernel."""

import numpy as np
import pytest

from tests.planner.nets import Net
from tests.planner.unverified import Unverified, checked

LINEAR = {"linear_epilogue": 1}
ACTIVATIONS = [
    ("relu", lambda net, x: net.Relu(x)),
    ("silu", Net.silu),
    ("gelu", Net.gelu),
    ("gelu", lambda net, x: net.Gelu(x)),
    ("gelu", lambda net, x: (0.5 + 0.5 * net.Erf(0.70710678 * x)) * x),
    ("gelu_tanh", Net.gelu_tanh),
    ("gelu_tanh", lambda net, x: net.Gelu(x, approximate="tanh")),
    (
        "gelu_tanh",
        lambda net, x: x * 0.5 * (1.0 + net.Tanh(0.79788456 * x * (1.0 + 0.044715 * x * x))),
    ),
]


@pytest.fixture
def net():
    return Net()


@pytest.fixture
def x(net):
    return net.input("x", "batch", "seq", 12)


@pytest.mark.parametrize(("name", "activate"), ACTIVATIONS)
def test_bias_and_activation_join_the_product(net, x, name, activate):
    plan = checked(net, activate(net, net.linear(x, 12, 20)))
    assert (plan.engines, plan.left) == (LINEAR, set())
    assert plan.problem("linear_epilogue").activation == name


@pytest.mark.parametrize("trans_a", [0, 1])
@pytest.mark.parametrize("trans_b", [0, 1])
def test_gemm_keeps_its_transposes_and_factors(net, trans_a, trans_b):
    a = net.input("a", *((12, "seq") if trans_a else ("seq", 12)))
    weight = net.weight(*((5, 12) if trans_b else (12, 5)))
    y = net.Gemm(a, weight, net.weight(1, 5), transA=trans_a, transB=trans_b, alpha=0.5, beta=-2.0)
    assert checked(net, y).engines == LINEAR


@pytest.mark.parametrize(
    ("equation", "shape"),
    [
        ("bsd,dn->bsn", (12, 5)),
        ("...d,nd->...n", (5, 12)),
        ("bsd,dhk->bshk", (12, 2, 3)),
        ("bsd,dz", (12, 5)),
    ],
)
def test_einsum_is_a_product(net, x, equation, shape):
    assert checked(net, net.Einsum(x, net.weight(*shape), equation=equation)).engines == LINEAR


def test_a_vector_on_either_side_is_a_product(net, x):
    outputs = x @ net.weight(12), net.input("v", 12) @ net.weight(12, 3)
    assert checked(net, *outputs).engines == {"linear_epilogue": 2}


def test_a_weight_is_followed_through_views_casts_and_arithmetic(net, x):
    stored = net.constant(net.rng.normal(size=(5, 12)).astype(np.float16))
    plan = checked(net, x @ (stored.cast(np.float32) * 0.1).transpose(1, 0))
    assert (plan.engines, plan.left) == (LINEAR, set())


def test_a_bias_that_varies_along_rows_is_no_bias(net):
    plan = checked(net, net.input("x", "batch", 6, 6) @ net.weight(6, 6) + net.weight(6, 1))
    assert not plan.problem("linear_epilogue").has_bias


def test_gemm_with_a_matrix_addend_is_a_near_miss(net):
    plan = checked(net, net.Gemm(net.input("x", 6, 6), net.weight(6, 6), net.weight(6, 6)))
    assert "not one constant row" in plan.misses("linear_epilogue")


@pytest.mark.parametrize(
    "lookalike", [lambda n, x: n.gelu(x, 1.4), lambda n, x: n.gelu_tanh(x, 0.0447)]
)
def test_gelu_with_another_constant_is_no_gelu(net, x, lookalike):
    plan = checked(net, lookalike(net, net.linear(x, 12, 20)))
    assert plan.problem("linear_epilogue").activation == "identity"
    assert "this is not gelu" in plan.misses("linear_epilogue")


def test_a_weight_that_is_also_an_input_is_no_constant(net, x):
    net.input("w", 12, 5)
    assert checked(net, x @ net.weight(12, 5, name="w")).engines == {}


def test_a_preactivation_that_is_needed_outside_is_saved(net, x):
    total = net.linear(x, 12, 20)
    plan = checked(net, net.gelu(total), total)
    assert [value.name for value in plan.only("linear_epilogue").saved] == [total.name]
    assert plan.left == set()


def test_a_product_with_a_second_consumer_keeps_its_value(net, x):
    product = x @ net.weight(12, 20)
    plan = checked(net, product + net.weight(20), net.Softmax(product))
    assert not plan.problem("linear_epilogue").has_bias


@pytest.mark.parametrize(("batch", "seq"), [(1, 1), (0, 4), (3, 0)])
def test_extents_of_0_and_1_work(net, x, batch, seq):
    y = net.layer_norm(net.Relu(net.linear(x, 12, 1)) + x, 12)
    assert checked(net, y, batch=batch, seq=seq).engines == LINEAR | {"residual_norm": 1}


def test_projections_of_one_input_are_one_product(net, x):
    outputs = (
        net.linear(x, 12, 16),
        net.linear(x.reshape(-1, 12), 12, 5, bias=False),
        net.linear(x, 12, 3),
    )
    plan = checked(net, *outputs)
    assert plan.engines == {"qkv_projection": 1}
    assert sorted(plan.problem("qkv_projection").widths) == [3, 5, 16]


def test_one_product_that_is_split_is_a_projection_group(net, x):
    assert checked(
        net, *net.Split(net.linear(x, 12, 9), outputs=3, num_outputs=3, axis=2)
    ).engines == {"qkv_projection": 1}


def test_a_projection_of_a_projection_is_not_merged_with_it(net, x):
    first = net.linear(x, 12, 12)
    assert checked(net, first, net.linear(first + x, 12, 12)).engines == {"linear_epilogue": 2}


def test_projections_of_different_slices_are_not_merged(net, x):
    outputs = (net.linear(x.cut(2, start, start + 6), 6, 4) for start in (0, 6))
    plan = checked(net, *outputs)
    assert (plan.engines, plan.left) == ({"linear_epilogue": 2}, set())


@pytest.mark.parametrize(("name", "activate"), ACTIVATIONS)
def test_a_gated_product_of_two_weights_is_one_kernel(net, x, name, activate):
    plan = checked(net, net.linear(x, 12, 20, bias=False) * activate(net, net.linear(x, 12, 20)))
    assert (plan.engines, plan.left) == ({"gated_ffn": 1}, set())
    assert plan.problem("gated_ffn").activation == name


@pytest.mark.parametrize(
    "cuts", [((0, 10), (10, 20)), ((10, 20), (0, 10)), ((0, 20, 2), (1, 20, 2))]
)
def test_a_gated_product_may_split_one_weight(net, x, cuts):
    both = net.linear(x, 12, 20)
    gate, up = (both.cut(2, *cut) for cut in cuts)
    plan = checked(net, net.silu(gate) * up)
    assert (plan.engines, plan.left) == ({"gated_ffn": 1}, set())


def test_a_gate_that_is_needed_outside_is_a_near_miss(net, x):
    gate = net.silu(net.linear(x, 12, 20))
    plan = checked(net, gate * net.linear(x, 12, 20), gate)
    assert plan.engines == {"linear_epilogue": 2}
    assert "needed outside" in plan.misses("gated_ffn")


def test_a_gate_of_another_input_is_not_gated(net, x):
    other = net.input("y", "batch", "seq", 12)
    y = net.silu(net.linear(x, 12, 20)) * net.linear(other, 12, 20)
    assert "gated_ffn" not in checked(net, y).engines


def test_doubles_are_recognised_but_have_no_kernel(net):
    y = net.input("x", "seq", 4, dtype=np.float64) @ net.constant(np.eye(4))
    plan = Unverified(net.model(y)).agrees()
    assert plan.only("linear_epilogue") not in plan.applied


RESPELLED = {
    "gelu by erfc": ("gelu", lambda net, x: 0.5 * x * (1.0 - net.Erf(-x * 0.5**0.5))),
    "gelu's mirror": ("identity", lambda net, x: 0.5 * x * (1.0 + net.Erf(-x * 0.5**0.5))),
    "a maximum with 0": ("relu", lambda net, x: net.Max(0.0, x)),
    "a clip at 0": ("relu", lambda net, x: net.Clip(x, 0.0)),
    "a maximum with 1": ("identity", lambda net, x: net.Max(x, 1.0)),
}


@pytest.mark.parametrize(("activation", "spell"), RESPELLED.values(), ids=RESPELLED)
def test_an_activation_is_known_by_what_it_computes(activation, spell):
    net = Net()
    plan = checked(net, spell(net, net.linear(net.input("x", "seq", 4), 4, 6)))
    assert plan.problem("linear_epilogue").activation == activation


@pytest.mark.parametrize(
    ("steps", "step"), [(40, lambda w: (w + w) * 0.5), (400, lambda w: w * 1.001)]
)
def test_a_weight_behind_endless_arithmetic_is_left_to_ort(steps, step):
    net = Net()
    weight = net.weight(20, 20)
    for _ in range(steps):
        weight = step(weight)
    assert checked(net, net.input("x", "seq", 20) @ weight).engines == {}
