"""What a client is told of its sizes, held against what ONNX Runtime does with them."""

import numpy as np
import pytest

from fuseline_planner.bounds.explain import explain_sizes
from fuseline_planner.bounds.find import find_bounds
from fuseline_planner.contract.bounds import Bounds
from fuseline_planner.graph.capture import capture
from fuseline_planner.loading.load import load_model
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Session, SessionSettings
from tests.planner.building import save
from tests.planner.nets import Net

HALVE = {"kernel_shape": [2, 2], "strides": [2, 2]}
DOWN = {
    "conv": lambda net, x: net.Conv(x, net.weight(1, 1, 3, 3), strides=[2, 2], pads=[1] * 4),
    "same": lambda net, x: net.Conv(
        x, net.weight(1, 1, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"
    ),
    "floor": lambda net, x: net.MaxPool(x, **HALVE),
    "ceil": lambda net, x: net.AveragePool(x, ceil_mode=1, **HALVE),
}
UP = {
    "resize": lambda net, x: net.Resize(x, None, [1.0, 1.0, 2.0, 2.0]),
    "transposed": lambda net, x: net.ConvTranspose(x, net.weight(1, 1, 2, 2), **HALVE),
    "padded": lambda net, x: net.ConvTranspose(
        x, net.weight(1, 1, 3, 3), strides=[2, 2], pads=[1] * 4, output_padding=[1, 1]
    ),
    "shuffle": lambda net, x: net.DepthToSpace(net.Conv(x, net.weight(4, 1, 1, 1)), blocksize=2),
}
JOIN = {
    "add": lambda net, a, b: a + b,
    "concat": lambda net, a, b: net.Conv(net.Concat(a, b, axis=1), net.weight(1, 2, 1, 1)),
}


def unet(net, x, depth, down="conv", up="resize", join="concat"):
    if depth == 0:
        return x
    below = unet(net, DOWN[down](net, x), depth - 1, down, up, join)
    return JOIN[join](net, x, UP[up](net, below))


def windows(net, x, side=7):
    height, width = (x.extent(axis) / [side] for axis in (2, 3))
    return x.reshape(x.extent(0), height, side, width, side)


class Case:
    def __init__(self, folder, net, *outputs):
        path = save(folder, net.model(*outputs))
        find_bounds(capture(load_model(path))).write(folder)
        self.bounds, self.source = Bounds.read(folder), Session(path, SessionSettings().literal())

    def said(self, **shapes):
        return explain_sizes(self.bounds, shapes)

    def runs(self, **shapes):
        try:
            self.source.run({name: np.ones(shape, np.float32) for name, shape in shapes.items()})
        except SessionFailure:
            return False
        return True

    def agrees_with_the_source(self, shapes):
        said = {shape: self.said(x=shape) for shape in shapes}
        assert {shape: not text for shape, text in said.items()} == {
            shape: self.runs(x=shape) for shape in shapes
        }
        assert not any("div(" in text for text in said.values())


def image(folder, layers, axes=("height", "width")):
    net = Net()
    return Case(folder, net, layers(net, net.input("x", "batch", 1, *axes)))


@pytest.mark.parametrize(
    ("depth", "down", "up", "join"),
    [
        (5, "conv", "resize", "add"),
        pytest.param(5, "floor", "transposed", "concat", marks=pytest.mark.slow),
        pytest.param(4, "ceil", "resize", "concat", marks=pytest.mark.slow),
        pytest.param(4, "same", "padded", "concat", marks=pytest.mark.slow),
        pytest.param(3, "floor", "shuffle", "add", marks=pytest.mark.slow),
        pytest.param(1, "conv", "transposed", "concat", marks=pytest.mark.slow),
    ],
)
def test_a_unet_asks_for_multiples_of_its_stride(tmp_path, depth, down, up, join):
    case, stride = image(tmp_path, lambda net, x: unet(net, x, depth, down, up, join)), 2**depth
    assert case.said(x=(1, 1, 65, 64)) == (
        f"in 'x', height and width must be multiples of {stride},"
        f" but height is 65 (64 or {64 + stride} would do)"
    )
    case.agrees_with_the_source([(1, 1, 32, width) for width in range(2, 100)])


@pytest.mark.parametrize(
    ("stem", "rule"), [("conv", "or up to 3 less"), ("floor", "or up to 3 more")]
)
def test_a_pyramid_behind_a_stem_is_not_said_to_need_exact_multiples(tmp_path, stem, rule):
    def pyramid(net, x):
        return unet(net, DOWN[stem](net, DOWN[stem](net, x)), 3)

    case = image(tmp_path, pyramid)
    assert f"height and width must be multiples of 32, {rule}, but" in case.said(x=(1, 1, 48, 48))
    case.agrees_with_the_source([(1, 1, height, 32) for height in range(4, 100)])


@pytest.mark.parametrize(
    ("layers", "rule"),
    [
        (windows, "height and width must be multiples of 7"),
        (lambda net, x: net.SpaceToDepth(x, blocksize=4), "width must be multiples of 4"),
        (
            lambda net, x: x.reshape(x.extent(0), x.extent(2), -1, 14),
            "width must be a multiple of 14",
        ),
        (
            lambda net, x: windows(net, net.Conv(x, net.weight(1, 1, 2, 2), **HALVE)),
            "must be multiples of 14, or up to 1 more",
        ),
        (
            lambda net, x: windows(net, net.Conv(x, net.weight(1, 1, 1, 2), pads=[0, 1] * 2), 2),
            "width must be 1 more than a multiple of 2",
        ),
    ],
)
def test_patches_and_windows_ask_for_sizes_that_they_divide(tmp_path, layers, rule):
    case = image(tmp_path, layers)
    assert rule in case.said(x=(1, 1, 28, 30))
    case.agrees_with_the_source([(2, 1, 28, width) for width in range(14, 60)])


def test_convolutions_without_padding_ask_for_a_least_size(tmp_path):
    def stem(net, x):
        for kernel, stride in ((10, 5), (3, 2), (3, 2)):
            x = net.Conv(x, net.weight(1, 1, kernel), strides=[stride])
        return x

    case = image(tmp_path, stem, ["samples"])
    assert case.said(x=(1, 1, 9)) == "'x' needs at least 40 along samples, not 9"
    case.agrees_with_the_source([(1, 1, samples) for samples in range(1, 60)])


def test_a_fixed_head_asks_for_a_range_of_sizes(tmp_path):
    def head(net, x):
        return net.Conv(x, net.weight(1, 1, 16), strides=[16]) @ net.weight(3, 2)

    case = image(tmp_path, head, ["seq"])
    assert case.said(x=(1, 1, 600)) == "'x' may have at most 63 along seq, not 600"
    case.agrees_with_the_source([(1, 1, seq) for seq in range(1, 90)])


@pytest.mark.parametrize("axes", [(None, None), ("unk__7", "unk__8")])
def test_axes_without_a_telling_name_go_by_their_number(tmp_path, axes):
    case = image(tmp_path, lambda net, x: unet(net, x, 2), axes)
    assert case.said(x=(1, 1, 8, 3)) == (
        "in 'x', axis 2 and axis 3 must be multiples of 4, but axis 3 is 3 (4 would do)"
    )


def test_where_no_rule_fits_the_nearest_sizes_are_named(tmp_path):
    case = image(tmp_path, lambda net, x: x.reshape(x.extent(0), -1, 12))
    assert case.said(x=(1, 1, 10, 9)) == (
        "the model can't take 10 along height of 'x' (8 or 12 would do)"
        " with 9 along width of 'x' (6 or 12 would do)"
    )
    case.agrees_with_the_source([(1, 1, h, w) for h in range(1, 13) for w in range(1, 13)])


def test_an_axis_that_follows_from_others_is_given_as_their_sum(tmp_path):
    net = Net()
    keys = net.Concat(net.input("cache", "batch", "past"), net.input("x", "batch", "seq"), axis=1)
    case = Case(tmp_path, net, keys * net.input("mask", "batch", "past + 1"))
    assert case.said(cache=(2, 4), x=(2, 3), mask=(2, 7)) == ""
    assert case.said(cache=(2, 4), x=(2, 3), mask=(2, 3)) == (
        "axis 1 of 'mask' must equal past + seq, which is 7, not 3"
    )
    assert case.runs(cache=(2, 4), x=(2, 3), mask=(2, 1))
    assert "must" not in case.said(cache=(2, 4), x=(2, 3), mask=(2, 1))


def test_a_limit_that_the_source_runs_past_is_not_called_the_models(tmp_path):
    net = Net()
    case = Case(tmp_path, net, net.weight(4, 2).cut(0, 0, net.input("x", "n").extent(0)))
    assert case.runs(x=(9,))
    assert case.said(x=(9,)) == "by the plan's assumptions, 'x' may have at most 4 along n, not 9"


def test_inputs_that_are_missing_or_of_the_wrong_rank_are_left_to_the_model(tmp_path):
    case = image(tmp_path, lambda net, x: unet(net, x, 2))
    assert case.said() == case.said(x=(3, 3)) == case.said(x=(1, 1, 3, 3, 3)) == ""


def test_an_empty_axis_is_not_blamed_where_the_model_takes_one(tmp_path):
    net = Net()
    x = net.input("x", "batch", "past")
    case = Case(tmp_path, net, net.Concat(*net.Split(x, [2, 2], axis=0, outputs=2), axis=1))
    assert case.said(x=(4, 0)) == ""
    assert case.said(x=(3, 0)) == "'x' must have 4 along batch, not 3"
    case = image(tmp_path, lambda net, x: net.SpaceToDepth(x, blocksize=2))
    assert case.runs(x=(1, 1, 0, 2))
    assert case.said(x=(1, 1, 0, 2)) == ""


def test_the_largest_sizes_that_an_empty_tensor_can_have_are_explained_too(tmp_path):
    case = image(tmp_path, lambda net, x: unet(net, x, 1).reshape(x.extent(0), -1, 12))
    assert "multiples of 2" in case.said(x=(0, 1, 2**63 - 1, 2**62))


def test_a_chain_of_strides_too_deep_to_try_leaves_the_other_rules(tmp_path):
    def deep(net, x):
        x = unet(net, x, 1)
        for _ in range(40):
            x = net.Conv(x, net.weight(1, 1, 3, 3), strides=[2, 2], pads=[1] * 4)
        return unet(net, x, 1)

    assert "multiples of 2," in image(tmp_path, deep).said(x=(1, 1, 3, 4))


def test_a_convolution_takes_only_the_channels_of_its_weight(tmp_path):
    net = Net()
    x = net.input("x", "batch", "channels", 4, 4)
    case = Case(tmp_path, net, net.Conv(x, net.weight(2, 3, 1, 1), group=2))
    case.agrees_with_the_source([(1, channels, 4, 4) for channels in range(1, 9)])
    assert case.said(x=(1, 4, 4, 4)) == "'x' must have 6 along channels, not 4"
