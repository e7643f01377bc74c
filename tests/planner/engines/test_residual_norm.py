import numpy as np
import pytest

from fuseline_planner.loading.load import load_model
from fuseline_planner.pipeline.recognition import recognise
from tests.planner.building import save
from tests.planner.nets import Net
from tests.planner.unverified import Unverified, checked

WIDTH = 12
FUSED = {"residual_norm": 1}


def by_sums(net, x):
    centred = x - x.sum(-1) / float(WIDTH)
    return (
        centred
        * ((centred * centred).sum(-1, keepdims=0).unsqueeze(-1) / float(WIDTH) + 1e-5) ** -0.5
    )


def as_flax(net, x, other=None):
    mean = x.mean(-1)
    moment = (other or x).mean(-1)
    variance = net.Max(0.0, (x * x).mean(-1) - moment * moment)
    return (x - mean) * (1.0 / net.Sqrt(variance + 1e-6) * net.weight(WIDTH)) + net.weight(WIDTH)


def as_keras(net, x, other=None):
    centred = x - x.mean(-1)
    factor = net.Reciprocal(net.Sqrt((centred * centred).mean(-1) + 1e-3)) * net.weight(WIDTH)
    return x * factor + (net.weight(WIDTH) - (other or x).mean(-1) * factor)


NORMS = {
    "flax": as_flax,
    "flax rms": lambda net, x: x * (((x * x).mean(-1) + 1e-6) ** -0.5 * net.weight(WIDTH)),
    "keras": as_keras,
    "whole": lambda net, x: net.LayerNormalization(x, net.weight(WIDTH), net.weight(WIDTH)),
    "whole, no bias": lambda net, x: net.LayerNormalization(x, net.weight(WIDTH), epsilon=0.1),
    "whole rms": lambda net, x: net.RMSNormalization(x, net.weight(WIDTH)),
    "decomposed": lambda net, x: net.layer_norm(x, WIDTH),
    "decomposed rms": lambda net, x: net.rms_norm(x, WIDTH),
    "by sums, with no scale": by_sums,
    "one plus the weight": lambda net, x: by_sums(net, x) * (1.0 + net.weight(WIDTH)),
}


@pytest.fixture
def net():
    return Net(opset=23)


def rows(net, name):
    return net.input(name, "batch", WIDTH, WIDTH)


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
@pytest.mark.parametrize("place", ["alone", "post-norm", "pre-norm"])
def test_every_spelling_is_one_kernel(net, norm, place):
    total = rows(net, "x") if place == "alone" else rows(net, "x") + rows(net, "y")
    plan = checked(net, norm(net, total), *[total] * (place == "pre-norm"))
    assert (plan.engines, plan.left) == (FUSED, set())
    assert len(plan.only("residual_norm").saved) == (place == "pre-norm")


def test_a_residual_may_repeat_over_the_batch(net):
    plan = checked(net, net.layer_norm(net.weight(1, WIDTH, WIDTH) + rows(net, "x"), WIDTH))
    assert plan.problem("residual_norm").residual_rows == WIDTH


def test_a_residual_that_is_broadcast_otherwise_is_added_first(net):
    plan = checked(net, net.layer_norm(rows(net, "x") + net.input("y", "batch", 1, WIDTH), WIDTH))
    assert plan.problem("residual_norm").residual_rows is None


def test_casts_around_a_norm_belong_to_it_on_a_gpu(net, tmp_path):
    x, y = (net.input(name, "seq", WIDTH, dtype=np.float16) for name in "xy")
    wide = (x + y).cast(np.float32)
    normed = (wide / net.Sqrt((wide**2.0).mean(-1) + 1e-6)).cast(np.float16)
    model = net.model(normed * net.constant(np.full(WIDTH, 2, np.float16)))
    (part,) = recognise(load_model(save(tmp_path, model)), "cuda")[1].partitions
    assert part.engine == "residual_norm"
    problem = part.calls[0].problem
    assert {tensor.dtype for tensor in problem.inputs + problem.outputs} == {np.dtype(np.float16)}
    assert Unverified(model).agrees(tolerance=2e-3).engines == FUSED  # in fp32, on the CPU


def test_a_norm_over_two_axes_has_wider_rows(net):
    y = net.LayerNormalization(rows(net, "x") + rows(net, "y"), net.weight(WIDTH), axis=1)
    assert checked(net, y).problem("residual_norm").width == WIDTH * WIDTH


def without_keepdims(net, x):
    return x / net.Sqrt((x**2.0).mean(-1, keepdims=0) + 1e-6)


LOOKALIKES = {
    "the exponent is not 2": lambda net, x: net.layer_norm(x, WIDTH, exponent=4.0),
    "not the last ones": lambda net, x: net.layer_norm(x, WIDTH, axis=0),
    "not divided by its own standard deviation or RMS": without_keepdims,
    "not one constant row": lambda net, x: net.LayerNormalization(x, net.weight(WIDTH, 1)),
}


@pytest.mark.parametrize(("reason", "lookalike"), LOOKALIKES.items())
def test_what_only_looks_like_a_norm_is_a_near_miss(net, reason, lookalike):
    plan = checked(net, lookalike(net, net.input("x", WIDTH, WIDTH)))
    assert "residual_norm" not in plan.engines
    assert reason in plan.misses("residual_norm")


def test_a_scale_for_each_row_stays_outside(net):
    plan = checked(net, by_sums(net, rows(net, "x")) * net.weight(WIDTH, 1))
    assert (plan.engines, plan.left) == (FUSED, {"Mul"})


def test_a_statistic_that_is_an_output_keeps_its_value(net):
    x = rows(net, "x")
    variance = (x**2.0).mean(-1)
    plan = checked(net, x / net.Sqrt(variance + 1e-6), variance)
    assert "needed outside" in plan.misses("residual_norm")


def test_a_large_mean_with_a_small_variance_loses_nothing(net):
    plan = Unverified(
        net.model(net.layer_norm(*[net.input("x", "seq", 16) + net.input("y", "seq", 16), 16]))
    )
    # Multiples of 1/8 about 4096 sum exactly in fp32, so the source's own result is exact too.
    steps = net.rng.integers(-8, 8, (11, 16)).astype(np.float32) / 8
    plan.agrees({"x": np.full((11, 16), 4096, np.float32), "y": steps})
    assert plan.engines == FUSED


@pytest.mark.parametrize("spell", [as_flax, as_keras])
def test_the_mean_of_another_tensor_makes_no_norm(net, spell):
    plan = checked(net, spell(net, rows(net, "x"), rows(net, "y") * 0.1))
    assert "residual_norm" not in plan.engines


def test_rounding_that_a_wider_result_would_show_is_kept(net):
    y = net.layer_norm(rows(net, "x"), WIDTH).cast(np.float16).cast(np.float32)
    assert "Cast" in checked(net, y).left
