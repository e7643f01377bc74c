"""Whether texts of different lengths may share a batch, as the graph alone tells it."""

import re

import numpy as np
import pytest

from fuseline_planner.contract.batching import Padding
from fuseline_planner.independence import analysis
from tests.planner.building import FIXTURES, Workshop
from tests.planner.independence.test_padding import HEADS, WIDTH, encoder, relative_bias
from tests.planner.nets import LOWEST, Net
from tests.planner.unverified import Unverified
from tests.suites import sampled

PUBLISHED = FIXTURES / "published"
APPENDED = 6


def typed(feeds):
    """With token types that the model has."""
    return {name: x % 2 if name == "token_type_ids" else x for name, x in feeds.items()}


def extends(plan, **sizes):
    """Whether appended zeros leave the source's answers alone, at masked tokens too."""
    padding, feeds = plan.independence.padding, typed(plan.feeds(**sizes))
    mask = feeds[padding.mask] = np.ones_like(feeds[padding.mask])
    if not padding.full_masks_only:
        mask[0, 2:5] = mask[1, -3:] = 0
    longer = dict(feeds)
    for name in padding.inputs:
        longer[name] = np.insert(feeds[name], [feeds[name].shape[1]] * APPENDED, 0, axis=1)
    expected, actual = plan.source.run(feeds), plan.planned.run(longer)
    for name, axis in padding.outputs.items():
        actual[name] = actual[name].take(range(actual[name].shape[axis] - APPENDED), axis)
    errors = (
        np.linalg.norm(actual[name].astype(float) - out) / np.linalg.norm(out.astype(float))
        for name, out in expected.items()
    )
    return all(error < 1e-5 for error in errors)


def attending(masked, *, cache=None, before=None):
    """One attention, whose scores go through `masked(net, scores, mask as floats)`."""
    net = Net()
    x = net.input("x", "batch", "seq", WIDTH)
    mask = net.input("mask", "batch", "total" if cache else "seq", dtype="i8")
    x = net.layer_norm(before(net, x, mask) if before else x, WIDTH)
    q, k, v = (net.linear(x, WIDTH, WIDTH).reshape(0, 0, 2, 8).transpose(0, 2, 1, 3) for _ in "qkv")
    if cache:
        k, v = (cache(net, net.input(n, "batch", 2, "past", 8), t) for n, t in (("k", k), ("v", v)))
    scores = masked(net, q @ k.transpose(0, 1, 3, 2), mask.cast("f"))
    return net.model(net.Softmax(scores, axis=3) @ v, *([k, v] if cache else []))


def hidden(net, scores, mask):
    return scores + ((1.0 - mask) * LOWEST).unsqueeze(1, 2)


def positions(net, scores):
    queries, keys = scores.extent(2), scores.extent(3)
    return net.positions(queries, keys - queries).unsqueeze(1), net.positions(keys)


def window(fill):
    def masked(net, scores, mask):
        near = net.Less(net.Abs(net.Sub(*positions(net, scores))), 2)
        return scores + net.Where(net.And(near, mask.cast("?").unsqueeze(1, 2)), 0.0, fill)

    return masked


def counted(extra):
    def masked(net, scores, mask):
        count = mask.cast("i8").sum(1).unsqueeze(1, 2)
        seen = net.Less(positions(net, scores)[1], count + extra if extra else count)
        return scores + net.Where(seen, 0.0, LOWEST)

    return masked


def both_masked(net, scores, mask):
    return net.Where((mask.unsqueeze(1, 2) * mask.unsqueeze(1, 3)).cast("?"), scores, LOWEST)


def from_the_end(net, scores, mask):
    distance = scores.extent(3) - positions(net, scores)[1]
    return hidden(net, scores + net.Gather(net.weight(64), distance), mask)


def numbered(**attributes):
    return lambda net, x, mask: (
        x + net.Gather(net.weight(64, WIDTH), net.CumSum(mask, 1, **attributes))
    )


def appended(net, past, new):
    return net.Concat(past, new, axis=2)


def standard_with_cache():
    net = Net(23)
    x = net.input("x", "batch", "seq", WIDTH)
    mask = net.input("mask", "batch", "total", dtype="i8").cast("?").unsqueeze(1, 2)
    mask = net.Expand(mask, net.Concat([1, 1], x.extent(1), [1], axis=0))
    pasts = [net.input(name, "batch", 2, "past", 8) for name in "kv"]
    operands = (net.linear(x, WIDTH, WIDTH) for _ in "qkv")
    heads = {"q_num_heads": 2, "kv_num_heads": 2}
    return net.model(*net.Attention(*operands, mask, *pasts, **heads, outputs=3))


EXTENSIBLE = {
    "a bias by distance": lambda: encoder(HEADS["mean"], bias=relative_bias),
    "a mild fill": lambda: encoder(HEADS["mean"], fill=-1e4),
    "a mild fill and a bias": lambda: encoder(HEADS["mean"], fill=-1e4, bias=relative_bias),
    "a count of the mask": lambda: attending(counted(0)),
    "positions from a running sum": lambda: attending(hidden, before=numbered()),
    "a cache": lambda: attending(hidden, cache=appended),
    "the standard operator's cache": standard_with_cache,
    "a window": lambda: attending(window(LOWEST)),
    "a window over a cache": lambda: attending(window(LOWEST), cache=appended),
    "masked queries": lambda: attending(both_masked),
}
REFUSED = {
    "ReduceMean .* across the tokens; export the model so that its mask": lambda: encoder(
        lambda net, x, w: x.mean(1)
    ),
    "no mask hides padding": lambda: attending(counted(1)),
    "a mask of .* depends on the number of tokens": lambda: attending(from_the_end),
    "CumSum .* across the tokens": lambda: attending(hidden, before=numbered(reverse=1)),
    "NaN at padding": lambda: attending(window(-np.inf)),
    "only by 10000": lambda: attending(
        lambda net, scores, mask: scores * 1e3 + ((1.0 - mask) * -1e4).unsqueeze(1, 2)
    ),
    "only by 10000, and": lambda: encoder(
        HEADS["tokens"], fill=-1e4, bias=lambda net, x: relative_bias(net, x) * 1e4
    ),
    "Concat .* across the tokens": lambda: attending(
        hidden, cache=lambda net, past, new: appended(net, new, past)
    ),
    "depends on the number": lambda: attending(
        lambda net, scores, mask: hidden(net, scores, mask / mask.extent(1).cast("f"))
    ),
    "batching is off: ReduceMean .* across the batch": lambda: encoder(
        lambda net, x, w: x - x.mean(0)
    ),
}


@pytest.mark.parametrize("name", EXTENSIBLE)
def test_appended_padding_changes_no_answer(name):
    plan = Unverified(EXTENSIBLE[name]())
    padding = plan.independence.padding
    assert padding.extensible and padding.reason is None, padding.reason
    assert padding.full_masks_only == ("window" in name or name == "masked queries")
    assert padding.past == (("k", 2) if "cache" in name else None)
    assert extends(plan)


@pytest.mark.parametrize("reason", REFUSED)
def test_where_it_might_the_plan_says_why(reason):
    padding = Unverified(REFUSED[reason]()).independence.padding
    assert not padding.extensible
    assert re.search(reason, padding.reason), padding.reason


@pytest.mark.parametrize("name", ["minilm.optimum", "minilm.O2", "smollm.optimum"])
def test_optimums_files_have_key_padding_that_may_be_extended(name):
    plan = Unverified(PUBLISHED / f"{name}.onnx")
    plan.agrees(typed(plan.feeds()))
    assert plan.engines["attention"] == 2 and plan.independence.padding.extensible
    for part in (part for part in plan.applied if part.engine == "attention"):
        (mask,) = part.calls[-1].problem.masks
        assert mask.keep.strides[-2:] == (0, 1)
        assert (mask.causal_offset is not None) == name.startswith("smollm")
    assert extends(plan) and extends(plan, past_sequence_length=0)


@pytest.mark.parametrize(
    "name",
    sampled(
        ["published/minilm.fp16", "published/minilm.bf16", "t5.script"],
        fast=["published/minilm.fp16"],
    ),
)
def test_the_probe_confirms_it(tmp_path, name):
    padding = Workshop(tmp_path, FIXTURES / f"{name}.onnx").build().plan.padding
    assert padding.extensible and padding.reason is None, padding.reason


def test_optimums_mask_hides_every_number_but_1():
    plan = Unverified(PUBLISHED / "minilm.optimum.onnx")
    sizes = {"batch_size": 2, "sequence_length": 4}
    feeds = {"attention_mask": np.array([[1, 2, -1, 0], [0, 0, 0, 3]])}
    plan.agrees(feeds | {"token_type_ids": np.zeros((2, 4), np.int64)}, **sizes)
    assert [node.op_type for node in plan.lowered.graph].count("Equal") == 1


@pytest.mark.slow
def test_a_mask_longer_than_the_cache_and_the_tokens_gets_the_sources_answer(tmp_path):
    plan = Unverified(path := FIXTURES / "smollm_cache.script.onnx")
    feeds = plan.feeds()
    feeds["attention_mask"] = np.pad(feeds["attention_mask"], [(0, 0), (0, 2)])
    workshop = Workshop(tmp_path, path)
    workshop.build()
    answers = workshop.runner().run(feeds).outputs
    for name, expected in plan.source.run(feeds).items():
        np.testing.assert_allclose(answers[name], expected, 1e-4, 1e-4)


def test_with_no_mask_the_plan_keeps_its_fields_and_gives_the_remedy():
    net = Net()
    model = net.model(net.Softmax(net.input("x", "batch", "seq", WIDTH), axis=1))
    padding = Unverified(model).independence.padding
    assert (padding.mask, padding.inputs, padding.outputs) == ("", (), {})
    assert not padding.extensible and "export the model with an attention mask" in padding.reason
    assert Unverified(FIXTURES / "vit.dynamo.onnx").independence.padding is None


def test_a_plan_that_was_stored_without_a_reason_still_parses():
    stored = '{"mask":"m","inputs":["m"],"outputs":{},"skipped":false,"extensible":true,"note":""}'
    assert Padding.model_validate_json(stored).reason is None


def test_the_probe_catches_a_wrong_proof_and_says_so(tmp_path, monkeypatch):
    proved = Unverified(encoder(HEADS["mean"])).independence.padding
    monkeypatch.setattr(analysis, "_padding", lambda *_: (proved, None))
    plan = Workshop(tmp_path, encoder(lambda net, x, w: x.mean(1))).build().plan
    assert plan.batching.enabled and not plan.padding.extensible
    assert "when padding was added" in plan.padding.reason
