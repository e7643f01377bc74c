"""Chains of views, against what ORT makes of them."""

import numpy as np
import pytest

from fuseline_kernels.extents import evaluate, symbol
from fuseline_planner.graph.layout import Layout
from fuseline_planner.runtime.failures import SessionFailure
from tests.planner.nets import END, Net
from tests.planner.unverified import Unverified, checked


def random_view(net, x, rank):
    """One more view of a tensor of this rank, and the new rank."""
    rng = net.rng
    axis, other = (int(n) for n in rng.integers(rank, size=2))
    bounds = [0, 1, 2, 5, -1, -2, -5, END, -END]
    extents = [x.extent(n) for n in range(rank)]
    match int(rng.integers(10)):
        case 0:
            return x.transpose(*rng.permutation(rank).tolist()), rank
        case 1 if rank > 1:
            axis = min(axis, rank - 2)
            return x.reshape(*extents[:axis], -1, *extents[axis + 2 :]), rank - 1
        case 2:
            return x.reshape(*extents[:axis], -1, 2, *extents[axis + 1 :]), rank + 1
        case 3:
            target = net.Concat(*extents[:axis], [3], *extents[axis:], axis=0)
            return net.Expand(x.unsqueeze(axis), target), rank + 1
        case 4:
            start, end = (int(n) for n in rng.choice(bounds, 2))
            return x.cut(axis, start, end, int(rng.choice([1, 1, 2, -1, -3]))), rank
        case 5:
            return x.cut(axis, 0, extents[other] / 2), rank
        case 6 if rank > 1:
            return net.Gather(x, int(rng.choice([0, 1, -1])), axis=axis), rank - 1
        case 7:
            return net.Gather(x, net.positions(extents[axis] - 1, 1), axis=axis), rank
        case 8:
            return net.Split(x, axis=axis, outputs=2, num_outputs=2)[other % 2], rank
    return net.Concat(x, x, axis=axis), rank


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 60)) for n in range(600)]
)
def test_a_chain_of_views_has_orts_shape_and_elements_wherever_the_assumptions_hold(seed):
    net = Net(seed=seed)
    x, rank = net.input("x", "batch", "seq", 12), 3
    for _ in range(4):
        x, rank = random_view(net, x, rank)
    y = net.Relu(x * 2.0)
    try:
        plan = Unverified(net.model(y, net.Cast(net.Shape(y), to=1)))
    except SessionFailure as refusal:  # ORT's own shape inference knows that it can't run
        assert "ShapeInferenceError" in str(refusal)
        return
    for sizes in ({"batch": 4, "seq": 6}, {"batch": 1, "seq": 7}, {"batch": 2, "seq": 1}):
        try:
            plan.source.run(plan.feeds(**sizes))
        except SessionFailure:
            continue
        declared = plan.graph.tensor(plan.graph.model.graph.inputs[0]).shape[:2]
        holds = [evaluate(extent, sizes) for extent in declared] == list(sizes.values())
        if holds and all(guard.holds(sizes) for guard in plan.graph.assumptions):
            plan.agrees(**sizes)


def test_every_way_of_splitting_heads_has_one_layout():
    net = Net()
    x = net.input("x", "batch", "seq", 32)
    direct = x.reshape(0, 0, 4, 8).transpose(0, 2, 3, 1)
    folded = x.reshape(0, 0, -1, 8).transpose(0, 2, 1, 3).reshape(-1, x.extent(1), 8)
    roundabout = folded.transpose(0, 2, 1).reshape(x.extent(0), 4, 8, -1)
    graph = checked(net, direct, roundabout).graph
    batch, seq = symbol("batch"), symbol("seq")
    expected = Layout.of((batch, 4, 8, seq), (32 * seq, 8, 1, 32))
    assert [graph.values[value].layout for value in graph.model.graph.outputs] == [expected] * 2
    assert graph.operations == []


def test_a_gather_at_a_range_is_a_view_that_assumes_the_table_is_long_enough():
    net = Net()
    x = net.input("x", "seq", 4)
    graph = checked(net, net.Gather(net.weight(16, 4), net.positions(x.extent(0), 2))).graph
    assert graph.operations == []
    assert [str(guard) for guard in graph.assumptions] == ["seq <= 14"]


def test_a_clamped_extent_that_meets_another_is_read_as_it_usually_is():
    net = Net()
    x = net.input("x", "seq", "seq")
    table = net.weight(1, 64)
    rows, columns = (net.Max(net.Sub([n], x.extent(0)), [0]) for n in (1, 64))
    plan = checked(net, net.Relu(x + table.cut(0, rows).cut(1, columns)))
    assert sorted(map(str, plan.graph.assumptions)) == ["1 <= seq", "seq <= 64"]
    assert plan.engines == {"elementwise": 1}


def test_a_truncation_that_meets_nothing_holds_for_any_length():
    net = Net()
    plan = checked(net, net.linear(net.input("x", "seq", 4).cut(0, 0, 8), 4, 4), seq=20)
    assert plan.graph.assumptions == ()


def test_axes_that_must_be_equal_become_one_symbol():
    net = Net()
    y = net.input("a", None, 4) * net.input("b", "seq", 4) + net.input("c", "other", 4)
    graph = Unverified(net.model(y)).agrees().graph
    assert len(graph.symbols) == 1


def test_sizes_are_followed_through_float_ranges_and_opaque_operators():
    net = Net()
    x = net.input("x", "seq")
    length = (x.extent(0) + 2).reshape().cast(np.float32)
    plan = checked(net, net.Pad(x, [1, 1]) * net.Range(0.0, length, 1.0) + 1.0)
    assert (plan.engines, list(plan.graph.symbols)) == ({"elementwise": 1}, ["seq"])


def test_an_extent_that_depends_on_data_is_a_symbol_of_its_own():
    net = Net()
    x = net.input("x", "seq", 4)
    picked = net.Compress(x, net.Greater(x.sum(1, keepdims=0), 0.0), axis=0)
    plan = checked(net, net.linear(picked, 4, 6).reshape(picked.extent(0), 2, 3))
    assert plan.engines == {"linear_epilogue": 1}
    assert len(plan.graph.symbols) == 2


def relative_positions(net, x):
    at = net.positions(x.extent(0))
    return net.Gather(net.weight(64, 4), at - at.unsqueeze(1)) + x


OUT_OF_RANGE = {
    "a slice past the end": lambda net, x: x.cut(0, 0, x.extent(0) * 2),
    "a window longer than the input": lambda net, x: x.cut(0, x.extent(0) - 64),
    "an empty range": lambda net, x: net.Range(64, x.extent(0).reshape(), 1).cast(np.float32),
    "indices of both signs": relative_positions,
}


@pytest.mark.parametrize("spell", OUT_OF_RANGE.values(), ids=OUT_OF_RANGE)
def test_nothing_is_assumed_that_ordinary_requests_break(spell):
    net = Net()
    x = net.input("x", "seq", 4)
    checked(net, net.linear(x, 4, 4), net.Relu(spell(net, x) * 2.0)).agrees(seq=3)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_squeeze_of_any_axis_has_no_rank_to_rely_on(batch):
    net = Net()
    x = net.input("x", "batch", 3, 4)
    y = net.Relu(net.Squeeze(x) * 2.0)
    checked(net, net.linear(x, 4, 4), y, net.Shape(y), batch=batch)


def test_numbers_beside_extents_are_rounded_by_a_cast():
    net = Net()
    x = net.input("x", "seq", 4)
    shape = net.Concat([2.5], x.extent(0).cast(np.float32), axis=0).cast(np.int64)
    checked(net, net.linear(x, 4, 4), net.ConstantOfShape(shape))
