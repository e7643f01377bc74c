"""The router's exactness, and the sort of its pairs."""

import numpy as np
import pytest

from benchmarks.conformance import cases
from benchmarks.conformance.cases import Case
from benchmarks.conformance.cuda_accuracy import check, everywhere, load_in_ort
from benchmarks.conformance.real_sizes import REAL_SIZED
from fuseline_kernels import targets
from tests.kernels.cuda.machine_code import instructions, launches, listing, wgmma_races


def start(backend, problem, weights, precision="auto", bucket=0):
    candidate = everywhere(backend.candidates(problem, precision)[0], bucket)
    return load_in_ort(backend.build(problem, candidate), backend.pack(problem, candidate, weights))


@pytest.mark.parametrize("precision", ["auto", "fp32"])
@pytest.mark.parametrize("operand", ["x", "weight"])
def test_a_router_tells_logits_apart_that_differ_in_the_22nd_bit(backend, precision, operand):
    x, weight = np.ones((1, 2), np.float32), np.eye(2, dtype=np.float32)
    (x if operand == "x" else weight)[:, 1] *= 1 + 2.0**-22
    _, indices = start(backend, cases.routing(2, 2, 1), {"weight": weight}, precision)(x)
    assert indices.tolist() == [[1]]


@pytest.mark.parametrize("bucket", [0, -1])
def test_a_router_errs_no_more_than_a_sum_in_fp32(backend, bucket):
    case = Case("", cases.routing(1024, 8, 8), cases.rows(64))
    weights, (x,) = case.weights(), case.inputs(case.sizes[0])
    expected, order = case.problem.reference([x], weights, case.sizes[0])
    summed = np.cumsum(x[:, :, None] * weights["weight"], axis=1, dtype=np.float32)[:, -1]
    odds = np.take_along_axis(np.exp(summed.astype(float)), order, 1)
    plain_error = np.linalg.norm(odds / odds.sum(1, keepdims=True) - expected)
    shares, indices = start(backend, case.problem, weights, bucket=bucket)(x)
    np.testing.assert_array_equal(indices, order)
    assert np.linalg.norm(shares - expected) <= plain_error


def test_a_router_of_many_rows_uses_warpgroup_products():
    backend, problem = targets.select("sm_90"), REAL_SIZED["routing"]
    logits, _ = launches(backend, problem, [everywhere(backend.candidates(problem, "auto")[0])])
    assert any(name.startswith("HGMMA") for name in instructions(logits))
    assert not wgmma_races(listing(logits))


@pytest.mark.parametrize(
    ("rows", "sorting"),
    [
        (128, [("place_pairs", 1)]),
        (129, [("count_pairs", 1), ("place_pairs", 2)]),
        pytest.param(
            8300, [("count_pairs", 63), ("place_pairs", 64)], marks=pytest.mark.exhaustive
        ),
    ],
)
def test_the_sort_shares_the_pairs_among_its_blocks(backend, standin, rows, sorting):
    # Most of a long request's indices name no expert, which keeps its products few.
    spread = {2: lambda indices: indices % (5 if rows < 1000 else 256)}
    case = Case("", cases.experts(8, 8, 8, 5, 2), cases.rows(rows), spread)
    check(backend, case, "fp16", everywhere(backend.candidates(case.problem, "fp16")[0]))
    assert [(each.entry, each.grid[0]) for each in standin.launches[:-3]] == sorting
