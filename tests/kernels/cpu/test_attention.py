import numpy as np
import pytest

from benchmarks.conformance.accuracy import check, start
from benchmarks.conformance.cases import BOOL, LOWEST, Case, M, N, attention, floats, lengths
from fuseline_kernels.problems.attention import Bias, Hide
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
