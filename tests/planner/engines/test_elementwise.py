import math

import numpy as np
import pytest

from tests.planner.nets import Net
from tests.planner.unverified import Unverified, checked

FUSED = {"elementwise": 1}


def atan2_by_quadrant(net, y, x, _):
    angle = net.Atan(y / x)
    turned = net.Where(net.Greater(y, 0.0), angle + math.pi, angle - math.pi)
    result = net.Where(net.Less(x, 0.0), turned, angle)
    return net.Where(net.IsNaN(result), 0.0, result)


CHAINS = {
    "a*b+c": lambda net, a, b, c: a * b + c,
    "(a+b)*c": lambda net, a, b, c: (a + b) * c,
    "atan2 by quadrant": atan2_by_quadrant,
    "atan2 by half angle": lambda net, y, x, _: (
        2.0 * net.Atan(y / (net.Sqrt(x * x + y * y) + x + 1.0))
    ),
    "atan2 by sign": lambda net, y, x, _: (
        net.Atan(y / x) + net.Sign(y) * net.Less(x, 0.0).cast(np.float32) * math.pi
    ),
    "max and min": lambda net, a, b, c: net.Min(net.Max(a, b, c), 1.0) - c,
    "powers": lambda net, a, b, c: net.Abs(a) ** b + c**2.0 + a**3.0,
    "unary": lambda net, a, b, c: net.Exp(-net.Abs(a)) * net.Tanh(b) + net.Log(net.Sigmoid(c)),
    "clips": lambda net, a, b, c: net.Clip(a, -1.0, 0.5) + net.HardSwish(b) * net.LeakyRelu(c),
    "a condition as a factor": lambda net, a, b, c: net.Less(a, b).cast(np.float32) * c,
    "a spelled gelu": lambda net, a, b, c: net.gelu(a),
}


@pytest.fixture
def net():
    return Net()


def operands(net):
    return (
        net.input("a", "batch", "seq", 5),
        net.input("b", "seq", 1),
        net.input("c", "batch", 1, 5),
    )


def dense(net):
    return [net.input(name, "seq") for name in "abc"]


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_a_chain_is_one_pass(net, chain):
    plan = checked(net, chain(net, *dense(net)))
    assert (plan.engines, plan.left) == (FUSED, set())


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_operands_broadcast(net, chain):
    assert "elementwise" in checked(net, chain(net, *operands(net))).engines


@pytest.mark.parametrize(
    "name", ["a*b+c", "max and min", "atan2 by quadrant", "atan2 by sign", "powers"]
)
def test_nan_and_infinity_come_out_as_onnx_has_them(net, name):
    special = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.5, -2.0], np.float32)
    grids = (grid.ravel() for grid in np.meshgrid(special, special, special))
    plan = Unverified(net.model(CHAINS[name](net, *dense(net))))
    assert plan.agrees(dict(zip("abc", grids, strict=True))).engines == FUSED


def test_views_are_read_in_place(net):
    a = net.input("a", "seq", 6)
    plan = checked(
        net, a.cut(1, 0, 3) * a.cut(1, -1, 0, -2) + net.input("b", 3, "seq").transpose(1, 0)
    )
    assert (plan.engines, plan.left) == (FUSED, set())


def test_one_operation_is_inherited_on_a_cpu(net):
    a, b, _ = dense(net)
    assert checked(net, a + b).only("elementwise").inherited_on == {"cpu"}


def test_an_intermediate_that_is_an_output_ends_a_chain(net):
    a, b, c = dense(net)
    middle = a * b + c
    assert checked(net, net.Relu(middle) * a, middle).engines == {"elementwise": 2}


def test_a_long_chain_is_cut(net):
    total, b, _ = dense(net)
    for _ in range(30):
        total = net.Sin(total) + b
    assert checked(net, total).engines == {"elementwise": 3}


def test_a_cast_that_rounds_is_kept(net):
    a, b, c = dense(net)
    assert "Cast" in checked(net, (a * b).cast(np.float16).cast(np.float32) + c).left


def test_integers_are_left_to_ort(net):
    n = net.input("n", "seq", dtype=np.int64)
    assert checked(net, (n + 2**40) / 7 * n).engines == {}


def test_steps_in_double_precision_keep_it(net):
    a, b, _ = dense(net)
    negative = net.Less(a.cast(np.float64) + np.float64(1e9), np.float64(1e9))
    assert "Less" in checked(net, net.Where(negative, a, a * b)).left
