"""A partition's inputs are filled at random to verify it, so they must be independent."""

import pytest

from tests.planner.building import Workshop, outcomes
from tests.planner.nets import LOWEST, Net


def projections_of_two_equal_views(net):
    x = net.input("x", "batch", 4, "seq")
    return [net.linear(x.transpose(0, 2, 1), 4, 6) for _ in range(2)]


def a_chain_over_two_equal_views(net):
    x, y = net.input("x", "seq", 6), net.input("y", 6, "seq")
    a, b, c = (tensor.transpose(1, 0).reshape(-1) for tensor in (x, y, x))
    return [a * b + c]


def a_causal_window_with_padding(net):
    x = net.input("x", "batch", "seq", 8)
    keys = net.positions(x.extent(1))
    queries = keys.unsqueeze(1)
    window = net.And(net.LessOrEqual(keys, queries), net.Greater(keys, queries - 4))
    seen = net.And(window, net.input("mask", "batch", 1, "seq", dtype=bool))
    return [net.Softmax(x @ x.transpose(0, 2, 1) + net.Where(seen, 0.0, LOWEST)) @ x]


@pytest.mark.parametrize(
    "spell",
    [projections_of_two_equal_views, a_chain_over_two_equal_views, a_causal_window_with_padding],
)
def test_a_right_kernel_passes_verification(tmp_path, spell):
    net = Net()
    built = Workshop(tmp_path, net.model(*spell(net))).build()
    assert outcomes(built.plan) == ["applied"]
