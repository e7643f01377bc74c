"""The rules by which requests merge and split, with no service."""

from dataclasses import replace

import numpy as np
import pytest

from fuseline_planner.contract.batching import Batching, Padding
from fuseline_planner.contract.signature import Port, Signature
from fuseline_service.serving.batch_tensors import Misfit, cut, cut_lists, join, place
from fuseline_service.serving.batching import (
    MAX_REQUESTS,
    BatchRules,
    Part,
    Request,
    default_budget,
    take_batch,
)
from tests.service.harness import tokens

OUT = Port(name="out", datatype="FP32", shape=None)
TEXT = (
    Port(name="input_ids", datatype="INT64", shape=("batch", "seq")),
    Port(name="attention_mask", datatype="INT64", shape=("batch", "seq")),
    Port(name="scale", datatype="FP32", shape=(1,), optional=True),
)


def rules(budget=512, kind="cpu", inputs=TEXT, enabled=True, **padding):
    found = Padding(
        mask="attention_mask",
        inputs=("input_ids", "attention_mask"),
        outputs={"states": 1, "scores": 2},
        note="",
        **{"skipped": False, "extensible": True, **padding},
    )
    signature = Signature(inputs=inputs, outputs=(OUT,))
    batching = Batching(enabled=enabled, reason="")
    return BatchRules.of(signature, batching, found if inputs is TEXT else None, kind, budget)


def queue_of(rules, *requests):
    requests = [Request(tokens(r) if isinstance(r, list) else r, rules) for r in requests]
    return [Part(n, request, 0, request.rows) for n, request in enumerate(requests)]


def batches(rules, *requests):
    """Each batch as its requests' numbers; a piece of one is (number, start, stop)."""
    queue, found = queue_of(rules, *requests), []
    while queue:
        batch = take_batch(queue, rules)
        found.append([p.owner if p.whole else (p.owner, p.start, p.stop) for p in batch])
    return found


def masked(*mask):
    return {"input_ids": np.full((1, len(mask)), 7), "attention_mask": np.array([mask])}


def test_requests_merge_oldest_first_up_to_the_budget():
    assert batches(rules(32), [8], [8, 8], [8, 8], [8], [8]) == [[0, 1, 3], [2, 4]]


def test_a_batch_holds_a_bounded_number_of_requests():
    sizes = [len(batch) for batch in batches(rules(10**6), *[[1]] * (MAX_REQUESTS + 5))]
    assert sizes == [MAX_REQUESTS, 5]


def test_without_batching_nothing_merges_or_splits():
    assert batches(rules(4, enabled=False), [2], [2], [9, 9]) == [[0], [1], [2]]


@pytest.mark.parametrize(
    "odd",
    [
        {**tokens([2] * 9), "scale": np.ones(9, np.float32)},
        {**tokens([2] * 9), "attention_mask": np.ones((1, 2), np.int64)},
        {name: array[:0] for name, array in tokens([2]).items()},
        {name: np.array(1) for name in tokens([2])},
    ],
    ids=["an optional input", "unequal rows", "no rows", "scalars"],
)
def test_a_request_without_a_plain_batch_axis_runs_alone_and_whole(odd):
    assert batches(rules(8), [2], odd, odd, [2]) == [[0, 3], [1], [2]]


def test_lengths_mix_while_the_padding_costs_less_than_the_runs_that_it_saves():
    requests = [16], [128], [20], [125], [60]
    assert batches(rules(), *requests) == [[0, 2], [1, 3], [4]]
    assert batches(rules(16_384, "cuda"), *requests) == [[0, 1, 2, 3, 4]]
    assert batches(rules(extensible=False), *requests, [16]) == [[0, 5], [1], [2], [3], [4]]


def test_under_a_window_only_requests_with_full_masks_are_extended():
    requests = masked(1, 1, 1), masked(1, 0), masked(1, 1), masked(1, 0)
    assert batches(rules(), *requests) == [[0, 1, 2, 3]]
    assert batches(rules(full_masks_only=True), *requests) == [[0, 2], [1, 3]]


def test_prompts_share_a_batch_if_their_caches_are_equally_long_and_their_masks_span_them():
    def prompt(past, new, mask):
        return masked(*[1] * mask) | {"input_ids": np.full((1, new), 7), "k": np.ones((1, 2, past))}

    own = replace(rules(past=("k", 2)), inputs=frozenset(prompt(0, 1, 1)))
    prompts = prompt(3, 2, 5), prompt(4, 1, 5), prompt(3, 4, 7), prompt(3, 1, 5), prompt(3, 0, 3)
    assert batches(own, *prompts) == [[0, 2], [1], [3], [4]]
    parts = queue_of(own, prompts[0], prompts[2])
    assert join(parts)["attention_mask"].tolist() == [[1] * 5 + [0] * 2, [1] * 7]
    short, long = cut(parts, {"states": np.zeros((2, 4)), "scores": np.zeros((2, 2, 7))})
    assert [x.shape for x in short.values()] == [(1, 2), (1, 2, 5)]
    assert [x.shape for x in long.values()] == [(1, 4), (1, 2, 7)]


def test_the_budget_counts_padding_unless_it_is_skipped():
    assert batches(rules(100, "cuda"), [10], [60]) == [[0], [1]]
    assert batches(rules(100, skipped=True), [10], [60]) == [[0, 1]]
    mostly_padding = [[64, 4, 4, 4, 64, 4]]
    assert batches(rules(128), *mostly_padding) == [[(0, 0, 2)], [(0, 2, 4)], [(0, 4, 6)]]
    assert batches(rules(128, skipped=True), *mostly_padding) == [[(0, 0, 4)], [(0, 4, 6)]]


@pytest.mark.parametrize(
    "odd",
    [
        masked(0, 1, 1),
        masked(0, 0, 0),
        masked(1, 2, 1),
        masked(1, 0.5, 1),
        {**masked(1, 1, 1), "input_ids": np.ones((1, 2), np.int64)},
    ],
    ids=["left padding", "no token", "a 2", "a half", "unequal lengths"],
)
def test_a_request_that_padding_could_change_keeps_to_its_own_length(odd):
    assert batches(rules(), odd, [4], odd, masked(1, 0, 1)) == [[0, 2], [1, 3]]


def test_a_large_request_is_split_and_others_get_in_between():
    found = batches(rules(16), [8] * 5, [3], [40, 40])
    assert found == [[(0, 0, 2)], [1], [(2, 0, 1)], [(0, 2, 4)], [(2, 1, 2)], [(0, 4, 5)]]


def test_a_part_from_a_failed_batch_gets_no_mates():
    queue = queue_of(rules(), [4], [4], [4], [4])
    queue[0].alone = queue[2].alone = True
    assert [[p.owner for p in take_batch(queue, rules())] for _ in range(3)] == [[0], [1, 3], [2]]


@pytest.mark.parametrize(
    ("datatype", "declared", "shape", "cost"),
    [
        ("FP32", ("n", 3, 224, 224), (2, 3, 224, 224), 196),
        ("FP32", ("n", "frames", 80), (2, 50, 80), 50),
        ("INT32", ("n", -1), (2, 50), 50),
        ("INT64", ("n", 48), (2, 48), 1 / 16),
        ("FP32", ("n",), (2,), 1 / 64),
    ],
    ids=["an image", "frames", "ids", "a table", "a column"],
)
def test_what_a_row_costs(datatype, declared, shape, cost):
    own = rules(inputs=(Port(name="x", datatype=datatype, shape=declared),))
    assert Request({"x": np.zeros(shape)}, own).tokens(0, 1) == cost


def test_the_default_budget_grows_with_the_device():
    assert default_budget("cpu", 1) < default_budget("cpu", 16) < default_budget("cuda", 16)


def test_a_lone_request_and_its_pieces_are_not_copied():
    queue = queue_of(own := rules(8), [4, 4], [4, 4, 4])
    for _ in range(2):
        (part,) = take_batch(queue, own)
        assert np.shares_memory(join([part])["input_ids"], part.request.inputs["input_ids"])


def test_outputs_that_break_the_plans_promise_are_not_handed_out():
    parts = queue_of(rules(), [4], [4, 4])
    with pytest.raises(Misfit):
        cut(parts, {"out": np.zeros((2, 5))})
    with pytest.raises(Misfit):
        cut_lists(parts, {"maps": b"[{}, {}]"})
    with pytest.raises(Misfit):
        place(parts[1], {"out": np.zeros((2, 1))}, {"out": np.zeros((2, 5))})


def model(inputs):
    ids = inputs["input_ids"] * inputs["attention_mask"]
    states = ids.cumsum(axis=1)
    return {"pooled": ids.sum(axis=1), "states": states, "scores": np.stack([ids, states], 1)}


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
@pytest.mark.parametrize("skipped", [False, True])
def test_in_any_traffic_each_row_runs_once_within_the_budget_and_in_its_turn(kind, skipped):
    random, own = np.random.default_rng(0), rules(96, kind, skipped=skipped)
    lengths = [list(random.integers(1, 40, random.choice([1, 1, 2, 9]))) for _ in range(80)]
    queue = queue_of(own, *lengths)
    requests, answers, rows = [part.request for part in queue], [{} for _ in queue], 0
    while queue:
        oldest, batch = queue[0], take_batch(queue, own)
        assert batch[0] is oldest
        mask = (inputs := join(batch))["attention_mask"]
        assert (mask.sum() if skipped else mask.size) <= own.budget
        rows += len(mask)
        for part, piece in zip(batch, cut(batch, model(inputs)), strict=True):
            place(part, piece, answers[part.owner])
    assert rows == sum(map(len, lengths))
    for request, answer in zip(requests, answers, strict=True):
        for name, expected in model(request.inputs).items():
            np.testing.assert_array_equal(answer[name], expected, strict=True)
