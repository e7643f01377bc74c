import numpy as np
import pytest

from fuseline_kernels.problems.experts import Experts, Routing
from tests.planner.nets import Net
from tests.planner.quantising import dynamic, quantised_rows
from tests.planner.unverified import checked

DEPTH, HIDDEN, EXPERTS, CHOSEN = 12, 10, 6, 2


def renormalised(net, logits):
    shares, indices = net.TopK(net.Softmax(logits), [CHOSEN], outputs=2)
    return shares / shares.sum(-1), indices


def softmax_last(net, logits):
    best, indices = net.TopK(logits, [CHOSEN], outputs=2)
    return net.Softmax(best), indices


ROUTERS = {
    "renormalised": renormalised,
    "as they are": lambda net, logits: net.TopK(net.Softmax(logits), [CHOSEN], outputs=2),
    "softmax last": softmax_last,
}


def experts(net, x, shares, indices, bias=False):
    """Row vectors times three separate weights; the fixtures have the other spelling."""

    def apply(rows, depth, width):
        product = rows @ net.Gather(net.weight(EXPERTS, depth, width), indices)
        return product + net.Gather(net.weight(EXPERTS, 1, width), indices) if bias else product

    rows = x.unsqueeze(1, 2)
    hidden = net.gelu(apply(rows, DEPTH, HIDDEN)) * apply(rows, DEPTH, HIDDEN)
    return (shares.unsqueeze(2, 3) * apply(hidden, HIDDEN, DEPTH)).sum(1, keepdims=0)


def kernels(plan):
    return [type(call.problem) for call in plan.only("grouped_moe").calls]


@pytest.mark.parametrize("route", ROUTERS.values(), ids=ROUTERS)
@pytest.mark.parametrize("seq", [1, 23])  # with one row, most experts have none
def test_the_router_and_the_experts_are_one_partition(route, seq):
    net = Net()
    x = net.input("x", "seq", DEPTH)
    plan = checked(net, experts(net, x, *route(net, net.linear(x, DEPTH, EXPERTS))), seq=seq)
    assert kernels(plan) == [Routing, Experts]
    assert plan.left == set()


def test_another_kind_of_router_is_left_to_ort():
    net = Net()
    x = net.input("x", "seq", DEPTH)
    chosen = net.TopK(net.Sigmoid(net.linear(x, DEPTH, EXPERTS)), [CHOSEN], outputs=2)
    assert kernels(checked(net, experts(net, x, *chosen))) == [Experts]


def test_a_quantised_router_is_a_product_of_its_own():
    net = Net()
    x = net.input("x", "seq", DEPTH)
    logits = dynamic(net, quantised_rows(net, x), DEPTH, EXPERTS)
    plan = checked(net, experts(net, x, *renormalised(net, logits)))
    assert kernels(plan) == [Experts]
    assert plan.problem("linear_epilogue").row_rounding == "by_tensor"


def test_router_logits_that_are_an_output_keep_their_value():
    net = Net()
    x = net.input("x", "seq", DEPTH)
    logits = net.linear(x, DEPTH, EXPERTS)
    assert kernels(checked(net, experts(net, x, *renormalised(net, logits)), logits)) == [Experts]


def test_indices_from_a_request_are_not_trusted():
    net = Net()
    x, shares = net.input("x", "seq", DEPTH), net.input("shares", "seq", CHOSEN)
    indices = net.Mod(net.input("indices", "seq", CHOSEN, dtype=np.int64), EXPERTS)
    plan = checked(net, experts(net, x, shares, indices))
    assert "no TopK" in plan.misses("grouped_moe")


def test_experts_with_biases_are_not_fused():
    net = Net()
    x = net.input("x", "seq", DEPTH)
    routed = renormalised(net, net.linear(x, DEPTH, EXPERTS))
    assert "grouped_moe" not in checked(net, experts(net, x, *routed, bias=True)).engines
