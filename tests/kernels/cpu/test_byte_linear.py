from dataclasses import replace

import numpy as np
import pytest

from benchmarks.conformance.accuracy import check, start
from benchmarks.conformance.cases import CASES, Case, linear
from fuseline_kernels import targets
from fuseline_kernels.hadamard import BLOCK, rotation
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.problems.quantisation import Grid
from fuseline_kernels.problems.weight_formats import IntegerFormat

FLOAT_CASES = [c for c in CASES if isinstance(c.problem, Linear) and not c.problem.integers]
U8, S8 = Grid(1.0, 0, 255), Grid(1.0, -128, 127)


def quantised(problem, rounding, zero_points="integer", **fields):
    integers = IntegerFormat(8, problem.depth, zero_points)
    return replace(problem, integers=integers, row_rounding=rounding, **fields)


def assert_exact(backend, grid, pairs, zero_point):
    """Each pair is rows and a matrix, of integers. All the matrices have one shape."""
    for x, matrix in pairs:
        depth, width = matrix.shape
        weights = {
            "weight0": matrix.astype(np.int8),
            "scale0": np.ones((1, width), np.float32),
            "zero_point0": np.broadcast_to(np.float32(zero_point), (1, width)),
        }
        run = start(backend, quantised(linear(depth, width), grid), weights, "auto", threads=1)
        expected = x.astype(np.int64) @ (matrix.astype(np.int64) - zero_point)
        np.testing.assert_array_equal(run(x.astype(np.float32))[0], expected.astype(np.float32))


def relative_errors(actual, expected):
    actual, expected = actual.astype(float), expected.astype(float)
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@pytest.mark.parametrize("grid", [U8, S8, Grid(1.0, -255, 0)], ids=["u8", "s8", "negative"])
@pytest.mark.parametrize("zero_point", [0, -128, 127])
def test_sums_are_exact_at_the_extremes_of_each_type(backend, grid, zero_point):
    random = np.random.default_rng(0)
    x = random.choice([grid.lowest, grid.highest], (7, 200))
    x[0], x[1] = grid.lowest, grid.highest
    matrix = random.choice([-128, 127], (200, 19))
    matrix[:, 0], matrix[:, 1] = -128, 127
    assert_exact(backend, grid, [(x, matrix)], zero_point)


def test_the_deepest_sum_is_exact(backend):
    assert_exact(backend, U8, [(np.full((1, 32768), 255), np.full((32768, 1), 127))], -128)


@pytest.mark.parametrize("weight", [8, 16, 32, 64, 127, -128])
def test_sums_are_exact_on_both_sides_of_what_16_bits_hold(backend, weight):
    """Equal terms meet the Cauchy-Schwarz bound. Each value fills a tile, which plans its runs."""
    x = np.arange(-128, 128).repeat(6)[:, None].repeat(64, 1)
    assert_exact(backend, S8, [(x, np.full((64, 2), weight))], 0)


def test_sums_are_exact_for_any_spread_of_rows_and_zero_points(backend):
    random = np.random.default_rng(0)
    spreads = np.geomspace(1, 150, 100)[:, None]
    x = np.clip(np.rint(random.standard_t(3, (100, 330)) * spreads), -100, 155)
    matrices = [np.clip(np.rint(random.normal(9, s, (330, 70))), -128, 127) for s in (5, 40)]
    pairs = [(x, matrix) for matrix in matrices]
    assert_exact(backend, Grid(1.0, -100, 155), pairs, random.integers(-20, 40, 70))


@pytest.mark.parametrize(
    "rounding", ["by_tensor", Grid(0.021, -101, 154)], ids=["dynamic", "static"]
)
@pytest.mark.parametrize("case", FLOAT_CASES, ids=str)
def test_a_quantised_product_agrees_with_the_reference(backend, case, rounding):
    zero_points = "none" if rounding == "by_tensor" else "integer"
    check(backend, replace(case, problem=quantised(case.problem, rounding, zero_points)))


@pytest.mark.parametrize(
    "rounding", ["by_tensor", Grid(float(np.float32(0.3)), -77, 178)], ids=["dynamic", "static"]
)
def test_values_at_and_beside_a_tie_are_rounded_as_onnx_says(backend, rounding):
    ties = ((np.arange(-77, 178) + 0.5) * 0.3).astype(np.float32)
    ends = np.float32([-77 * 0.3, 178 * 0.3])
    x = np.concatenate([ties, np.nextafter(ties, 99), np.nextafter(ties, -99), ends])[:, None]
    problem = quantised(linear(1, 1), rounding, "none")
    weights = {"weight0": np.ones((1, 1), np.int8), "scale0": np.ones((1, 1), np.float32)}
    (expected,) = problem.reference([x], weights, {"n": len(x)})
    np.testing.assert_array_equal(start(backend, problem, weights)(x)[0], expected)


def test_a_product_is_rounded_to_its_grid_before_the_bias(backend):
    """The scales are powers of two, so the ties are the same in any precision."""
    grids = (Grid(0.25, -9, 12), None)
    problem = linear(70, 20, 33, has_bias=True)
    case = Case("", quantised(problem, Grid(2**-5, -128, 127), product_grids=grids), ())
    weights = case.weights() | {"scale0": np.full((1, 20), 2**-9, np.float32)}
    inputs = case.inputs({"n": 8})
    expected = case.problem.reference(inputs, weights, {"n": 8})
    for actual, wanted in zip(
        start(backend, case.problem, weights)(*inputs), expected, strict=True
    ):
        np.testing.assert_allclose(actual, wanted, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("case", FLOAT_CASES, ids=str)
def test_int8_is_near_the_float_product(backend, case):
    """Two sides with 28 steps for each deviation err by 1.5%, and a gate has two products."""
    problem, weights = case.problem, case.weights()
    run = start(backend, problem, weights, "int8")
    inputs = case.inputs(case.sizes[-1])
    expected = problem.reference(inputs, weights, case.sizes[-1])
    for actual, wanted in zip(run(*inputs), expected, strict=True):
        assert relative_errors(actual.ravel(), wanted.ravel()) < 0.015 * (1 + problem.gated)


@pytest.mark.parametrize("planned_on", ["avx2", "avx512_vnni"])
def test_int8_suits_rows_of_any_size_and_shape_wherever_it_was_planned(backend, planned_on):
    case = Case("", linear(384, 400), ())
    weights, (x,) = case.weights(), case.inputs({"n": 7})
    x[0] *= 1e-25
    x[1] *= 1e25
    x[2, 5] = 3000
    x[3] += 50
    x[4, 64:] = 0
    x[5] = 100 * weights["weight0"][:, 0]  # the largest sums that a row of this norm can give
    foreign = targets.select("cpu")
    foreign.hardware = planned_on
    (actual,) = start(foreign, case.problem, weights, "int8")(x)
    assert relative_errors(actual, x.astype(float) @ weights["weight0"]).max() < 0.02


@pytest.mark.parametrize("depth", [64, 9 * 64, 32768])
def test_int8_sums_fit_where_each_run_meets_its_bound(backend, depth):
    """After the rotation all terms have one size, and each row is parallel to a column."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (2, depth // BLOCK, BLOCK))
    signs[0] = 1
    x = (signs @ rotation().T).reshape(2, depth).astype(np.float32)
    (actual,) = start(backend, linear(depth, 2), {"weight0": x.T}, "int8")(x)
    np.testing.assert_allclose(actual.diagonal(), depth, rtol=1 / 27)  # half a step on each side


@pytest.mark.parametrize("rounding", [None, S8], ids=["int8", "static"])
def test_a_row_of_zeros_or_with_nan_does_not_touch_its_batch_mates(backend, rounding):
    problem = linear(500, 100, has_bias=True)
    case = Case("", quantised(problem, rounding) if rounding else problem, ())
    weights, (x,) = case.weights(), case.inputs({"n": 300})
    x[6], x[8, 499] = 0, np.nan
    run = start(backend, case.problem, weights, "int8")
    (actual,) = run(x)
    np.testing.assert_array_equal(actual[6], weights["bias0"])
    assert np.isnan(actual[8]).all()
    np.testing.assert_array_equal(run(x[7:8])[0], actual[7:8])


@pytest.mark.parametrize("rounding", [None, "by_tensor"])
def test_any_number_of_threads_gives_the_same_bits(backend, rounding):
    problem = linear(300, 100, activation="gelu")
    case = Case("", quantised(problem, rounding) if rounding else problem, ())
    runs = [start(backend, case.problem, case.weights(), "int8", threads=n) for n in (1, 3)]
    np.testing.assert_array_equal(*(run(*case.inputs({"n": 250})) for run in runs))


def test_int8_quantises_a_files_bytes_afresh_when_its_rows_are_not_rounded(backend):
    case = Case("", quantised(linear(128, 200), None), ())
    weights, inputs = case.weights(), case.inputs({"n": 3})
    assert backend.candidates(case.problem, "int8")[0].kernel == "cpu_byte_linear"
    (actual,) = start(backend, case.problem, weights, "int8")(*inputs)
    (expected,) = case.problem.reference(inputs, weights, {"n": 3})
    assert relative_errors(actual, expected).max() < 0.02


def test_int8_keeps_little_more_than_a_quarter_of_the_bytes(backend):
    case = Case("", linear(384, 384, has_bias=True), ())
    (candidate,) = backend.candidates(case.problem, "int8")
    (packed,) = backend.pack(case.problem, candidate, case.weights())
    assert packed.nbytes < 0.27 * 384 * 384 * 4


def test_a_product_too_deep_for_32_bits_stays_in_floats(backend):
    (candidate,) = backend.candidates(linear(32769, 1), "int8")
    assert (candidate.kernel, candidate.precision) == ("cpu_linear", "auto")
