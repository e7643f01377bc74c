"""vision_preprocess and convolution."""

from itertools import permutations

import numpy as np
import pytest

from tests.planner.nets import Net
from tests.planner.unverified import Unverified, checked

FUSED = {"vision_preprocess": 1}


@pytest.fixture
def net():
    return Net()


def resized(net, x, axes=(2, 3), **attributes):
    return net.Resize(x, None, None, [13, 9], axes=axes, **{"mode": "linear"} | attributes)


def normalised(net, x, channels_last=False):
    shape = (3,) if channels_last else (3, 1, 1)
    mean, deviation = (
        np.reshape(v, shape).astype(np.float32) for v in ([0.5, 0.4, 0.3], [2, 3, 4])
    )
    return (x / 255.0 - mean) / deviation


@pytest.mark.parametrize("order", list(permutations(["swap", "transpose", "resize", "normalise"])))
def test_the_steps_may_come_in_any_order(net, order):
    x, last = (
        net.input("image", "batch", "height", "width", 3, dtype=np.uint8).cast(np.float32),
        True,
    )
    for step in order:
        if step == "swap":
            x = net.Gather(x, [2, 1, 0], axis=3 if last else 1)
        elif step == "transpose":
            x, last = x.transpose(0, 3, 1, 2), False
        elif step == "resize":
            x = resized(net, x, (1, 2) if last else (2, 3))
        else:
            x = normalised(net, x, last)
    plan = checked(net, x)
    assert plan.engines == FUSED
    assert plan.left <= ({"Gather", "Transpose"} if order[-1] in ("swap", "transpose") else set())


SWAPS = {
    "slice": lambda net, x: x.cut(1, -1, -(2**63), -1),
    "split": lambda net, x: net.Concat(
        *net.Split(x, outputs=3, num_outputs=3, axis=1)[::-1], axis=1
    ),
    "any order": lambda net, x: net.Gather(x, [1, 2, 0], axis=1),
}


@pytest.mark.parametrize("swap", SWAPS.values(), ids=SWAPS)
def test_channels_may_be_swapped_in_any_way(net, swap):
    x = net.input("image", "batch", 3, "height", "width")
    plan = checked(net, normalised(net, swap(net, normalised(net, x))))
    assert (plan.engines, plan.left) == (FUSED, set())


@pytest.mark.parametrize(
    "mode", ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
)
@pytest.mark.parametrize("by_scales", [False, True])
def test_coordinates_are_those_of_resize(net, mode, by_scales):
    x = net.input("image", 1, 3, "height", "width")
    given = [[1.0, 1.0, 0.5, 1.5]] if by_scales else [None, [1, 3, 1, 50]]
    y = net.Resize(x, None, *given, mode="linear", coordinate_transformation_mode=mode)
    assert checked(net, y).engines == FUSED


def test_an_image_needs_no_batch_axis_and_may_be_cropped(net):
    x = net.input("image", 20, 30, 3, dtype=np.uint8).cut(0, 2, 18).cast(np.float32)
    plan = checked(net, normalised(net, x.transpose(2, 0, 1).unsqueeze(0)))
    assert (plan.engines, plan.left) == (FUSED, set())


@pytest.mark.parametrize(
    ("attributes", "reason"), [({"mode": "cubic"}, "mode cubic"), ({"antialias": 1}, "antialias")]
)
def test_a_resize_that_the_kernel_lacks_has_a_reason(net, attributes, reason):
    x = net.input("image", "batch", 3, "height", "width")
    plan = checked(net, normalised(net, resized(net, x, **attributes)))
    assert reason in plan.only("vision_preprocess").unsupported


def test_a_mean_for_each_column_is_not_one_for_each_channel(net):
    x = net.input("image", "batch", 3, 5, 3, dtype=np.uint8).cast(np.float32)
    plan = checked(net, (x - net.weight(3, 1, 1)) * net.weight(5, 1))
    assert "Mul" in plan.left


def test_a_convolution_takes_its_norm_residual_and_activation(net):
    x = net.input("x", "batch", 6, "height", "width")
    statistics = [net.weight(6) for _ in range(3)]
    y = net.Conv(x, net.weight(6, 6, 3, 3), net.weight(6), pads=[2, 1, 2, 1], dilations=[2, 1])
    y = net.BatchNormalization(y, *statistics, np.full(6, 0.7, np.float32)) * net.weight(6, 1, 1)
    plan = checked(net, net.Relu(x + y))
    (part,) = plan.partitions
    assert (part.engine, part.inherited_on) == ("convolution", {"cpu"})

    (call,), feeds = part.calls, plan.feeds()
    sizes = dict(zip(("batch", "", "height", "width"), feeds["x"].shape, strict=True))
    (folded,) = call.problem.reference([feeds["x"]] * 2, call.weights(), sizes)
    (expected,) = plan.source.run(feeds).values()
    assert np.linalg.norm(folded - expected) < 1e-5 * np.linalg.norm(expected)


def test_a_depthwise_convolution_is_inherited_everywhere(net):
    y = net.Conv(net.input("x", 1, 6, 8, 8), net.weight(6, 1, 3, 3), group=6)
    assert checked(net, y).only("convolution").inherited_on == {"cpu", "cuda"}


def test_batch_norm_in_training_is_not_folded(net):
    y = net.Conv(net.input("x", 2, 6, 8, 8), net.weight(6, 6, 1, 1))
    ones = [np.ones(6, np.float32)] * 4
    y, *_ = net.BatchNormalization(y, *ones, training_mode=1, outputs=3)
    plan = Unverified(net.model(y)).agrees()
    assert [node.op_type for node in plan.only("convolution").nodes] == ["Conv"]
