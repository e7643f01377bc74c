from functools import partial

import numpy as np
import pytest

from fuseline_kernels import operator
from fuseline_planner.contract.errors import InvalidOptions
from tests.planner.building import FIXTURES, Workshop, normal, outcomes
from tests.planner.nets import LOWEST, Net
from tests.planner.unverified import Unverified

WIDTH = 16
# Right and left padding, holes, no token, all tokens, one token.
ROWS = ("1110000", "0000111", "1010010", "0000000", "1111111", "0001000")
MASK = np.array([[int(digit) for digit in row] for row in ROWS])
EXPORTS = """minilm.dynamo minilm.script smollm.dynamo smollm.script gpt2.script gpt_neox.dynamo
    mixtral.dynamo t5.script torch_encoder.dynamo"""


def encoder(head, *, before=None, fill=LOWEST, bias=None, opset=20):
    net = Net(opset)
    x, mask = net.input("x", "batch", "seq", WIDTH), net.input("mask", "batch", "seq", dtype="i8")
    weights = mask.cast("f")
    x = net.layer_norm(before(net, x) if before else x, WIDTH)
    q, k, v = (net.linear(x, WIDTH, WIDTH).reshape(0, 0, 2, 8).transpose(0, 2, 1, 3) for _ in "qkv")
    scores = q @ k.transpose(0, 1, 3, 2) * 0.3
    if bias:
        scores = scores + bias(net, x)
    if fill:
        scores = scores + ((1.0 - weights) * fill).unsqueeze(1, 2)
    mixed = (net.Softmax(scores, axis=3) @ v).transpose(0, 2, 1, 3).reshape(0, 0, WIDTH)
    states = net.layer_norm(x + net.linear(mixed, WIDTH, WIDTH), WIDTH)
    return net.model(head(net, states, weights.unsqueeze(2)))


def relative_bias(net, x):
    positions = net.positions(x.extent(1))
    return net.Gather(net.weight(64), net.Abs(positions.unsqueeze(1) - positions))


def agrees(plan):
    return plan.agrees({"mask": MASK}, batch=len(MASK), seq=MASK.shape[1])


def spans_padding(plan):
    """The kernels that still run on every position."""
    ours = (node for node in plan.lowered.graph if node.domain == operator.DOMAIN)
    return [node.name.partition("/")[2] for node in ours if "seq" in str(node.outputs[0].shape)]


HEADS = {
    "tokens": lambda net, x, w: x,
    "labels": lambda net, x, w: net.ArgMax(net.linear(x, WIDTH, 5), axis=2),
    "flags": lambda net, x, w: net.Less(x, 0.0).transpose(0, 2, 1),
    "mean": lambda net, x, w: (x * w).sum(1) / net.Max(w.sum(1), 1e-9),
    "fused sum": lambda net, x, w: (net.Tanh(x) * w).sum(1),
    "maximum": lambda net, x, w: net.ReduceMax(net.Where(w.cast("?"), x, -1e9), [1]),
    "first": lambda net, x, w: net.Tanh(net.linear(net.Gather(x, 0, axis=1), WIDTH, 4)),
    "last": lambda net, x, w: net.Gather(x, -1, axis=1),
    "unit length": lambda net, x, w: x / net.Sqrt((x * x).sum(2)),
}


@pytest.mark.parametrize("head", HEADS)
def test_real_tokens_and_pooled_outputs_are_the_sources_and_masked_ones_are_zero(head):
    plan = agrees(Unverified(encoder(HEADS[head]), padding="skip"))
    assert set(spans_padding(plan)) == {"cpu_elementwise"}  # they make and apply the mask
    assert plan.independence.padding.extensible == (head != "last")


def test_masked_tokens_are_not_computed():
    plan = Unverified(encoder(HEADS["tokens"]), padding="skip")
    x = normal(*MASK.shape, WIDTH)
    (clean,) = plan.planned.run({"x": x, "mask": MASK}).values()
    assert not clean[MASK == 0].any()
    x[MASK == 0] = np.nan
    np.testing.assert_array_equal(*plan.planned.run({"x": x, "mask": MASK}).values(), clean)


def test_a_mask_with_other_numbers_gives_the_sources_answer():
    plan = Unverified(encoder(HEADS["mean"], fill=-1e4), padding="skip")
    plan.agrees({"mask": MASK * np.array([[1], [-1], [2], [1], [1], [3]])}, batch=6, seq=7)


def test_an_old_opset_with_a_mild_fill_skips_padding():
    agrees(Unverified(encoder(HEADS["mean"], fill=-1e4, opset=11), padding="skip"))


def test_attention_with_a_bias_by_position_keeps_the_positions():
    plan = agrees(Unverified(encoder(HEADS["mean"], bias=relative_bias), padding="skip"))
    assert spans_padding(plan) == ["cpu_elementwise", "cpu_attention"]
    assert "attention" in plan.independence.padding.note


def test_what_comes_before_the_first_norm_may_mix_tokens_but_then_the_length_matters():
    model = encoder(HEADS["tokens"], before=lambda net, x: x - x.mean(1))
    assert not agrees(Unverified(model, padding="skip")).independence.padding.extensible


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (
            lambda: encoder(lambda net, x, w: x.mean(1)),
            "ReduceMean .* mixes values across the tokens",
        ),
        (lambda: encoder(lambda net, x, w: (x * (1.0 - w)).sum(1)), "ReduceSum .* across"),
        (lambda: encoder(lambda net, x, w: (x * w.cut(1, -1, -(2**62), -1)).sum(1)), "across"),
        (lambda: encoder(lambda net, x, w: net.Gather(x, 1, axis=1)), "only some of the tokens"),
        (lambda: encoder(lambda net, x, w: net.CumSum(x, 1)), "CumSum .* across the tokens"),
        (lambda: encoder(lambda net, x, w: x - x.mean(0)), "across the batch's rows"),
        (lambda: encoder(HEADS["mean"], fill=None), "no mask hides padding"),
        (lambda: encoder(HEADS["mean"], fill=-5.0), "no mask hides padding"),
    ],
)
def test_skipping_is_refused_where_masked_tokens_may_matter(model, reason):
    with pytest.raises(InvalidOptions, match=reason):
        Unverified(model(), padding="skip")
    padding = Unverified(model()).independence.padding
    assert padding.extensible == (padding.reason is None)
    assert '"padding": "skip"' not in padding.note


@pytest.mark.parametrize(
    ("name", "reason"), [("smollm_cache", "key-value cache"), ("vit", "no input can be a mask")]
)
def test_skipping_is_refused_without_a_mask_of_just_the_tokens(name, reason):
    with pytest.raises(InvalidOptions, match=reason):
        Unverified(FIXTURES / f"{name}.dynamo.onnx", padding="skip")


@pytest.mark.parametrize("name", EXPORTS.split())
def test_real_exports_skip_padding(name):
    plan = Unverified(FIXTURES / f"{name}.onnx", padding="skip")
    plan.agrees({"attention_mask": MASK}, batch=len(MASK), seq=MASK.shape[1])
    if name != "t5.script":  # its decoder has no padding, and its encoder a bias by position
        assert not {"cpu_attention", "cpu_linear", "cpu_experts"} & {*spans_padding(plan)}


def wander(rng, net, x, weights):
    """Works along random axes, in random orders of them, and may pool at the end."""
    sizes = {"batch": x.extent(0), "seq": x.extent(1), "width": WIDTH}
    axes = list(sizes)
    for _ in range(rng.integers(1, 5)):
        order = [axes[n] for n in rng.permutation(3)]
        axis = axes.index(rng.choice(["seq", "width", "width"]))
        match rng.integers(7):
            case 0 | 1:
                x, axes = x.transpose(*map(axes.index, order)), order
            case 2 if rng.random() < 0.4:
                x, axes = x.reshape(*map(sizes.get, order)), order
            case 3:
                x = net.Softmax(x, axis=axis)
            case 4:
                x = net.Tanh(x) * x.cut(axis, -1, -(2**62), -1) + x.cut(axis, 0, 1)
            case 5:
                x = (x.reshape(-1, 4) @ net.weight(4, 4)).reshape(*map(sizes.get, axes))
            case 6:
                place = [1 if name != "seq" else -1 for name in axes]
                x = x * net.Sin(net.positions(sizes["seq"]).cast("f")).reshape(*place) + 1.0
    x = x.transpose(*map(axes.index, sizes))
    return (x * weights).sum(1) if rng.random() < 0.5 else net.Neg(x)


@pytest.mark.slow
def test_what_is_shown_of_random_graphs_is_so():
    skipped = extended = 0
    for seed in range(60):
        model = encoder(partial(wander, np.random.default_rng(seed)))
        plan = Unverified(model)
        padding = plan.independence.padding
        if '"padding": "skip"' in padding.note:
            agrees(Unverified(model, padding="skip"))
            skipped += 1
        if padding.extensible:
            x, mask = normal(2, 7, WIDTH), MASK[[0, 2]]
            (long,) = plan.source.run({"x": x, "mask": mask}).values()
            (short,) = plan.source.run({"x": x[:, :6], "mask": mask[:, :6]}).values()
            np.testing.assert_allclose(long[:, :6], short, 1e-4, 1e-5, err_msg=str(seed))
            extended += 1
    assert skipped > 15 and extended > 15


def test_the_plan_suggests_skipping_where_it_was_not_asked_for(tmp_path):
    padding = Workshop(tmp_path, FIXTURES / "minilm.dynamo.onnx").build().plan.padding
    assert not padding.skipped and padding.extensible and '"padding": "skip"' in padding.note
    assert (padding.mask, padding.outputs) == ("attention_mask", {"out": 1})


@pytest.mark.parametrize("disabled", [(), ("attention",), ("residual_norm", "linear_epilogue")])
def test_a_build_verifies_it_whatever_falls_back(tmp_path, disabled):
    workshop = Workshop(tmp_path, FIXTURES / "smollm.dynamo.onnx")
    plan = workshop.build(padding="skip", disabled_engines=disabled).plan
    assert plan.padding.skipped and plan.batching.enabled and plan.verification.scope == "model"
    assert set(outcomes(plan)) <= {"applied", "inherited", "policy"}


def test_the_source_model_gives_zeros_too_when_it_serves_a_request(tmp_path):
    workshop = Workshop(tmp_path, encoder(HEADS["tokens"]))
    workshop.build(padding="skip")
    result = workshop.runner().run({"x": normal(2, 7, WIDTH), "mask": MASK[:1]})
    (out,) = result.outputs.values()
    assert result.fallback and not out[:, 3:].any() and out[:, :3].all()
