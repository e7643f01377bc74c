from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from benchmarks.conformance import accuracy
from benchmarks.conformance.cases import CASES, Case, linear, rows
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.problems.quantisation import Grid
from fuseline_kernels.problems.weight_formats import IntegerFormat

FLOAT_CASES = [c for c in CASES if isinstance(c.problem, Linear) and not c.problem.integers]
check, start = (partial(each, precision="auto") for each in (accuracy.check, accuracy.start))
each_rounding = pytest.mark.parametrize("rounding", [None, "by_block"])
each_width = pytest.mark.parametrize("bits", [4, 8])


def quantised(problem, rounding, bits=4, block=32, zero_points="none", **fields):
    integers = IntegerFormat(bits, block, zero_points)
    return replace(problem, integers=integers, row_rounding=rounding, **fields)


@each_rounding
@each_width
@pytest.mark.parametrize("block", [16, 32, 128])
@pytest.mark.parametrize("zero_points", ["none", "integer"])
def test_sums_are_exact_at_the_extremes_of_each_type(backend, rounding, bits, block, zero_points):
    random, ends = np.random.default_rng(0), [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1]
    x = random.choice([-127, 127], (8, 200))
    x[0], x[1] = -127, 127
    # Without VNNI, these two fill one 16-bit sum of a lane and empty the other.
    x[2], x[3] = np.tile([127, 127, -127, -127], 50), np.tile([-127, -127, 127, 127], 50)
    matrix = random.choice(ends, (200, 67))
    matrix[:, [0, 1, 65, 66]] = ends * 2
    problem = quantised(linear(200, 67), rounding, bits, block, zero_points)
    shape = problem.weight_shapes()["scale0"]
    points = random.choice(ends if zero_points == "integer" else [0], shape)
    weights = {"weight0": matrix.astype(np.int8), "scale0": np.ones(shape), "zero_point0": points}
    run = start(backend, problem, weights, threads=1)
    expected = x @ (matrix - points[np.arange(200) // block])
    for count in (1, 2, 8):
        np.testing.assert_array_equal(run(x[:count].astype(np.float32))[0], expected[:count])


@each_rounding
@pytest.mark.parametrize("case", FLOAT_CASES, ids=str)
def test_each_epilogue_agrees_with_the_reference(backend, case, rounding):
    check(backend, replace(case, problem=quantised(case.problem, rounding)))


@each_rounding
@each_width
@pytest.mark.parametrize(
    ("depth", "block", "zero_points"),
    [
        (0, 32, "none"),
        (9, 1, "none"),
        (50, 12, "float"),
        (100, 40, "integer"),
        (20, 256, "float"),
        (811, 811, "none"),
    ],
)
def test_blocks_may_have_any_size(backend, rounding, bits, depth, block, zero_points):
    problem = quantised(linear(depth, 77, has_bias=True), rounding, bits, block, zero_points)
    check(backend, Case("", problem, rows(1, 35)))


@each_width
def test_a_static_files_rows_are_rounded_to_their_grid(backend, bits):
    problem = quantised(linear(71, 19), Grid(0.021, -100, 155), bits, 32, "integer")
    check(backend, Case("", problem, rows(0, 1, 300)))


@each_width
@pytest.mark.parametrize("zero_points", ["none", "float"])
def test_widening_gives_the_bits_of_an_fp32_copy(backend, bits, zero_points):
    plain = linear(800, 100, has_bias=True, activation="gelu")
    case = Case("", quantised(plain, None, bits, 32, zero_points), ())
    weights = case.weights()
    narrow = start(backend, case.problem, weights)
    wide = start(backend, plain, weights | {"weight0": case.problem.matrix(weights, 0)})
    for count in (1, 2, 3, 4, 5, 40):
        inputs = case.inputs({"n": count})
        np.testing.assert_array_equal(narrow(*inputs), wide(*inputs))


def test_values_at_and_beside_a_tie_are_rounded_as_the_reference_does(backend):
    ties = ((np.arange(-127, 127) + 0.5) * 0.3).astype(np.float32)
    values = np.concatenate([ties, np.nextafter(ties, 99), np.nextafter(ties, -99)])
    x = np.stack([values, np.full_like(values, 127 * 0.3)], 1)
    problem = quantised(linear(2, 1), "by_block")
    weights = {"weight0": np.int8([[1], [0]]), "scale0": np.ones((1, 1), np.float32)}
    (expected,) = problem.reference([x], weights, {"n": len(x)})
    np.testing.assert_array_equal(start(backend, problem, weights)(x)[0], expected)


@each_rounding
def test_a_product_is_rounded_to_its_grid_before_the_bias(backend, rounding):
    """The products are whole numbers of 1/512, so the ties are the same in any precision."""
    plain = linear(70, 20, 48, has_bias=True)
    grids = (Grid(0.25, -9, 12), Grid(2.0, -128, 127))
    case = Case("", quantised(plain, rounding, product_grids=grids), ())
    weights = case.weights()
    weights |= {name: np.full_like(weights[name], 2**-9) for name in ("scale0", "scale1")}
    x = np.random.default_rng(0).integers(-127, 128, (8, 70)).astype(np.float32)
    x[:, ::32] = 127
    expected = case.problem.reference([x], weights, {"n": 8})
    for actual, wanted in zip(start(backend, case.problem, weights)(x), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@each_rounding
def test_a_rows_bits_depend_on_neither_its_batch_mates_nor_the_threads(backend, rounding):
    case = Case("", quantised(linear(496, 100, has_bias=True), rounding), ())
    weights, (x,) = case.weights(), case.inputs({"n": 300})
    x[5], x[6], x[8, 495], x[9, 0] = 1e-44, 0, np.nan, np.inf
    run = start(backend, case.problem, weights, threads=3)
    (actual,) = run(x)
    np.testing.assert_array_equal(actual[5:7], [weights["bias0"]] * 2)
    assert np.isnan(actual[8]).all()
    assert not np.isfinite(actual[9]).any()
    np.testing.assert_array_equal(run(x[7:8])[0], actual[7:8])
    np.testing.assert_array_equal(start(backend, case.problem, weights, threads=1)(x)[0], actual)


def test_int8_rounds_the_rows_of_a_4_bit_file_by_block(backend):
    case = Case("", quantised(linear(96, 50), None), ())
    weights, inputs = case.weights(), case.inputs({"n": 3})
    (candidate,) = backend.candidates(case.problem, "int8")
    assert (candidate.kernel, candidate.precision) == ("cpu_block_linear", "int8")
    asked = start(backend, replace(case.problem, row_rounding="by_block"), weights)
    allowed = start(backend, case.problem, weights, precision="int8")
    np.testing.assert_array_equal(allowed(*inputs), asked(*inputs))


def test_fp32_leaves_the_rows_as_they_are_though_the_file_permits_rounding(backend):
    case = Case("", quantised(linear(96, 50), None), ())
    weights, inputs = case.weights(), case.inputs({"n": 3})
    permitted = replace(case.problem, row_rounding="by_block")
    (actual,) = start(backend, permitted, weights, precision="fp32")(*inputs)
    np.testing.assert_array_equal(actual, start(backend, case.problem, weights)(*inputs)[0])


@each_rounding
@pytest.mark.parametrize(("bits", "block", "share"), [(4, 32, 0.16), (8, 384, 0.26)])
def test_weights_stay_narrow(backend, rounding, bits, block, share):
    case = Case("", quantised(linear(384, 400), rounding, bits, block), ())
    (candidate,) = backend.candidates(case.problem, "auto")
    (packed,) = backend.pack(case.problem, candidate, case.weights())
    assert packed.nbytes < share * 384 * 400 * 4
