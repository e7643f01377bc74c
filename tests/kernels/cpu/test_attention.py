from dataclasses import replace

import numpy as np
import pytest

from benchmarks.conformance.accuracy import assert_within, check, start
from benchmarks.conformance.cases import BOOL, LOWEST, Case, M, N, attention, floats, lengths
from fuseline_kernels.problems.attention import Bias, Hide
from fuseline_kernels.problems.quantisation import Grid
from fuseline_kernels.tensors import Tensor, View

SQUARE = View(3, (0, 0, 0, M, 1))


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(
    ("mask", "extra"),
    [
        (Hide(None, 0, LOWEST), ()),
        (Hide(SQUARE, None, -np.inf), (Tensor(BOOL, (N, M)),)),
        (Bias(SQUARE), (floats(N, M),)),
        (Hide(None, 0, -1e4), ()),
        (Hide(SQUARE, None, -1e4, replaces=True), (Tensor(BOOL, (N, M)),)),
    ],
    ids=["causal", "keep", "bias", "mild", "mild-replacing"],
)
def test_dead_tiles_are_never_read(backend, mask, extra, queries):
    def causal(values):
        keep = np.tri(*values.shape, dtype=bool)
        return keep if values.dtype == bool else np.where(keep, 0, LOWEST)

    case = Case("", attention(8, mask, extra=extra), (), {3: causal})
    run, inputs = start(backend, case.problem, {}), case.inputs({"b": 1, "n": queries, "m": 600})
    (clean,) = run(*inputs)
    # A weight of 0 would still let this through, so only skipping keeps it out.
    inputs[2][:, 256:] = np.nan
    np.testing.assert_array_equal(run(*inputs)[0], clean)


@pytest.mark.parametrize("queries", [1, 20])
def test_a_large_score_shows_through_a_mild_mask(backend, queries):
    problem = attention(8, Hide(None, 0, -1e4))
    q, k, v = Case("", problem, ()).inputs({"b": 1, "n": queries, "m": 600})
    q[...], k[:, 400] = 1, 1e5
    (out,) = start(backend, problem, {})(q, k, v)
    (expected,) = problem.reference([q, k, v], {}, {"b": 1, "n": queries, "m": 600})
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(np.unique(out), np.unique(v[:, 400]))


@pytest.mark.parametrize("zeroes_nan", [False, True])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_one_bad_score_spoils_its_own_row_even_in_a_dead_tile(backend, poison, zeroes_nan):
    def poisoned(bias):
        bias[:, 128:] = LOWEST
        bias[0, -1] = poison
        return bias

    problem = attention(8, Bias(SQUARE), extra=(floats(N, M),), zeroes_nan=zeroes_nan)
    check(backend, Case("poisoned", problem, lengths((1, 300), (20, 300)), {3: poisoned}))


SCORES, PROBABILITIES = Grid(0.375, -20, 25), Grid(2**-9, 0, 255)


@pytest.mark.parametrize("grids", [(SCORES, None), (None, PROBABILITIES), (SCORES, PROBABILITIES)])
@pytest.mark.parametrize(
    "masks", [(), (Hide(None, 300, -1e4),), (Hide(None, -1, -np.inf),), (Hide(None, -1, LOWEST),)]
)
def test_scores_and_probabilities_are_rounded_to_their_grids(backend, masks, grids):
    """A probability that is all but halfway may go either way, so its value is allowed for."""
    problem = replace(attention(8, *masks), score_grid=grids[0], probability_grid=grids[1])
    run = start(backend, problem, {})
    for queries, keys in [(1, 3), (1, 300), (20, 1), (20, 128), (30, 800)]:
        sizes = {"b": 1, "n": queries, "m": keys}
        # Products of such numbers are exact, so each score has one right rounding.
        inputs = [np.rint(x * 4) / 4 for x in Case("", problem, ()).inputs(sizes)]
        (actual,), (expected,) = run(*inputs), problem.reference(inputs, {}, sizes)
        doubt = 0
        if grids[1]:
            finer, coarser = (
                replace(problem, probability_grid=Grid(2**-9 * factor, 0, 255)).reference(
                    [*inputs[:2], np.abs(inputs[2])], {}, sizes
                )[0]
                / factor
                for factor in (1 - 2e-6, 1 + 2e-6)
            )
            doubt = np.nan_to_num(np.abs(finer - coarser))
        assert_within(actual, expected, doubt + np.full(expected.shape, 1e-5))
