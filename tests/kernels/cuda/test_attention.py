"""What the attention kernel skips, shares and splits. `test_kernels.py` has its plain cases."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.conformance import cases
from benchmarks.conformance.cases import LOWEST, B, Case, M, N, floats, lengths
from benchmarks.conformance.cuda_accuracy import check, everywhere, load_in_ort
from benchmarks.conformance.cuda_attention_cases import BY_KEY, KEEP, MILD, SPLIT_CASES, SQUARE
from fuseline_kernels import targets
from fuseline_kernels.extents import evaluate
from fuseline_kernels.problems.attention import Bias, Hide
from fuseline_kernels.tensors import View

FEW_ROWS = 0  # the first bucket
KEYS = 300
LIVE = np.arange(KEYS) < 100  # in the first tile, however wide
MILD_FORMS = {
    "keep": ((Hide(BY_KEY, None, MILD),), KEEP, [LIVE[None]]),
    "replacing": ((Hide(BY_KEY, None, MILD, replaces=True),), KEEP, [LIVE[None]]),
    "bias": ((Bias(BY_KEY),), (floats(B, M),), [np.float32(MILD) * ~LIVE[None]]),
    "causal": ((Hide(None, 97, MILD),), (), []),
}


def start(backend, problem):
    candidate = everywhere(backend.candidates(problem, "auto")[0])
    return load_in_ort(backend.build(problem, candidate), ())


def operands(problem, queries=3, keys=KEYS):
    sizes = {"b": 1, "n": queries, "m": keys}
    return sizes, Case("", problem, ()).inputs(sizes)[:3]


def mild(form):
    masks, extra, arrays = MILD_FORMS[form]
    return cases.attention(8, *masks, extra=extra), arrays


def assert_is_key_200s_value(backend, problem, sizes, inputs):
    (out,) = start(backend, problem)(*inputs)
    (expected,) = problem.reference(inputs, {}, sizes)
    np.testing.assert_array_equal(np.unique(expected), np.unique(inputs[2][:, 200]))
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("form", MILD_FORMS)
def test_tiles_under_a_mild_fill_are_skipped(backend, form):
    problem, masks = mild(form)
    run, (_, (q, k, v)) = start(backend, problem), operands(problem)
    (clean,) = run(q, k, v, *masks)
    v[:, 128:] = np.nan  # a weight of 0 would let this through, so only skipping keeps it out
    assert np.isfinite(clean).all()
    np.testing.assert_array_equal(run(q, k, v, *masks)[0], clean)


@pytest.mark.parametrize("form", ["keep", "bias", "causal"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_large_score_shows_through_a_mild_fill(backend, form, sign):
    problem, masks = mild(form)
    sizes, (q, k, v) = operands(problem)
    q[...], k[:, 200] = sign, sign * 3584  # a score of 10,137, which is just enough
    assert_is_key_200s_value(backend, problem, sizes, [q, k, v.round(), *masks])


@pytest.mark.parametrize("form", ["keep", "replacing"])
def test_hidden_keys_count_where_the_live_scores_are_lower_still(backend, form):
    problem, masks = mild(form)
    _, (q, k, v) = operands(problem)
    q[...], k[...], v[...] = 1, np.where(LIVE, -8192, 0)[:, None], (np.arange(KEYS) >= 200)[:, None]
    (out,) = start(backend, problem)(q, k, v, *masks)
    np.testing.assert_array_equal(out, np.float32(0.5))


@pytest.mark.slow
@pytest.mark.parametrize("view", [BY_KEY, SQUARE], ids=["by-key", "square"])
def test_another_mask_can_lift_a_key_out_of_a_mild_fill(backend, view):
    lift = floats(B, M) if view == BY_KEY else floats(B, N, M)
    masks = Hide(BY_KEY, None, MILD), Bias(replace(view, slot=4))
    problem = cases.attention(8, *masks, extra=(*KEEP, lift))
    sizes, (q, k, v) = operands(problem)
    bias = np.zeros_like(lift.empty(sizes))
    bias[..., 200] = -2 * MILD
    assert_is_key_200s_value(backend, problem, sizes, [q, k, v.round(), LIVE[None], bias])


def test_a_nan_key_under_a_mild_fill_spoils_its_head_as_in_the_source(backend):
    problem, masks = mild("keep")
    _, (q, k, v) = operands(problem)
    k[0, 200, 0] = np.nan
    (out,) = start(backend, problem)(q, k, v, *masks)
    assert np.isnan(out[..., :8]).all()
    assert np.isfinite(out[..., 8:]).all()


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(name, precision, marks=mark)
        for name in SPLIT_CASES
        for precision, mark in {
            "fp16": pytest.mark.slow,
            "auto": pytest.mark.exhaustive,
            "fp32": pytest.mark.exhaustive,
        }.items()
    ],
)
def test_split_keys_match_the_reference(backend, standin, name, precision):
    case = SPLIT_CASES[name]
    candidate = everywhere(backend.candidates(case.problem, precision)[0], FEW_ROWS)
    check(backend, case, precision, candidate)
    entries = [launch.entry for launch in standin.launches]
    assert entries == ["attention", "join_keys"] * len(case.sizes)


def test_a_short_past_takes_one_launch_and_a_group_of_heads_one_block(backend, standin):
    case = replace(SPLIT_CASES["left-padding"], sizes=lengths((1, 0), (1, 511)))
    candidate = everywhere(backend.candidates(case.problem, "fp16")[0], FEW_ROWS)
    check(backend, replace(case, shaped={}), "fp16", candidate)
    assert [tuple(launch.grid) for launch in standin.launches] == [(4, 1, 1)] * 2


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_a_sequence_never_sees_the_nan_of_the_next(backend):
    problem = cases.attention(16)
    run = start(backend, problem)
    q, k, v = Case("", problem, ()).inputs({"b": 2, "n": 3, "m": 37})
    (clean,) = run(q, k, v)
    k[1], v[1] = np.nan, np.inf
    np.testing.assert_array_equal(run(q, k, v)[0][0], clean[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:All-NaN")
def test_a_packed_sequence_never_sees_the_nan_of_its_neighbours(backend):
    case = cases.packed_sequences()
    run, inputs = start(backend, case.problem), case.inputs(case.sizes[0])
    (clean,) = run(*inputs)
    for operand in inputs[:3]:
        operand[:, :3], operand[:, 74:] = np.nan, np.inf
    np.testing.assert_array_equal(run(*inputs)[0][:, 3:74], clean[:, 3:74])


def encoder(heads, size):
    width = heads * size
    view = View(0, (N * width, size, width, 1))
    return replace(
        cases.attention(size),
        inputs=(floats(B, N, width),),
        outputs=(floats(B, N, width),),
        batch=(B, heads),
        keys=N,
        **dict.fromkeys(("q", "k", "v", "out"), view),
    )


def grids(problem, precision, sizes):
    """On an H100: for each candidate, the blocks of each of its launches."""
    backend = targets.select("sm_90")
    for candidate in backend.candidates(problem, precision):
        template = backend.template(problem, candidate)
        rows = evaluate(template.rows, sizes)
        chosen = next(
            each
            for each in template.schedules(candidate)
            if each.max_rows is None or rows <= each.max_rows
        )
        yield [np.prod([evaluate(axis, sizes) for axis in call.grid]) for call in chosen.calls]


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("batch", [1, 8, 64])
@pytest.mark.parametrize(("size", "length"), [(32, 128), (64, 197), (64, 2048)])
def test_an_encoder_fills_half_the_card_in_one_launch(precision, batch, size, length):
    found = list(grids(encoder(12, size), precision, {"b": batch, "n": length}))
    assert {len(launches) for launches in found} == {1}
    assert max(blocks for (blocks,) in found) >= 132 // 2


@pytest.mark.parametrize("batch", [1, 8, 64])
def test_a_step_over_a_long_past_fills_the_card(batch):
    problem = cases.attention(128, Hide(None, M - N, LOWEST), groups=4)
    default, *_ = grids(problem, "fp16", {"b": 2 * batch, "n": 1, "m": 8192})
    assert 128 <= default[0] <= 2 * 132
