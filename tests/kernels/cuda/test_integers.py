"""Products with integer weights, against integer arithmetic in NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.conformance import cases
from benchmarks.conformance.cases import N, floats
from benchmarks.conformance.cuda_accuracy import check, everywhere, load_in_ort
from benchmarks.conformance.cuda_cases import CASES, INT8_CASES, rotated_qkv
from benchmarks.conformance.cuda_quantised_cases import GRID, quantised
from fuseline_kernels import hadamard, targets
from fuseline_kernels.extents import evaluate, product
from fuseline_kernels.problems.elementwise import Elementwise, Lookup, Step
from fuseline_kernels.problems.quantisation import Grid
from fuseline_kernels.problems.weight_formats import IntegerFormat
from fuseline_kernels.tensors import Tensor, View
from tests.kernels.cuda.machine_code import configured
from tests.kernels.cuda.standin import CAPABILITIES

slow = pytest.mark.slow


def start(backend, problem, weights, precision="auto", bucket=0):
    candidate = everywhere(backend.candidates(problem, precision)[0], bucket)
    return load_in_ort(backend.build(problem, candidate), backend.pack(problem, candidate, weights))


def unit_weights(*matrices, zero_point=None):
    weights = {}
    for i, matrix in enumerate(matrices):
        ones = np.ones((1, matrix.shape[1]), np.float32)
        weights |= {f"weight{i}": matrix.astype(np.int8), f"scale{i}": ones}
        if zero_point is not None:
            weights[f"zero_point{i}"] = ones * np.float32(zero_point)
    return weights


@pytest.mark.parametrize(
    ("bits", "depth", "rounding", "lowest"),
    [
        (8, 64, "by_tensor", 0),
        pytest.param(8, 1100, "by_tensor", -255, marks=slow),
        pytest.param(8, 1100, Grid(1.0, 0, 255), 0, marks=slow),
        pytest.param(8, 1100, Grid(1.0, -128, 127), -128, marks=slow),
        pytest.param(4, 67, Grid(1.0, 0, 255), 0, marks=slow),
    ],
)
def test_sums_are_exact_at_the_extremes_of_each_type(backend, bits, depth, rounding, lowest):
    """Past 2^24, sums that were kept in floats would differ from one that is rounded once."""
    random, half = np.random.default_rng(0), 2 ** (bits - 1)
    x = random.choice([lowest, lowest + 255], (5, depth))
    x[0], x[1] = lowest, lowest + 255
    matrix = random.choice([-half, half - 1], (depth, 12))
    matrix[:, :3], matrix[:, 3:6] = -half, half - 1
    zero_points = np.resize([-half, 0, half - 1], 12)
    problem = quantised(depth, 12, bits=bits, zero_points="integer", row_rounding=rounding)
    run = start(backend, problem, unit_weights(matrix, zero_point=zero_points))
    (out,) = run(x.astype(np.float32))
    np.testing.assert_array_equal(out, (x @ (matrix - zero_points)).astype(np.float32))


@slow
def test_a_sum_too_deep_for_an_int32_does_not_wrap(backend):
    depth = 2**15 + 2**9
    problem = quantised(depth, 1, zero_points="integer", row_rounding=Grid(1.0, 0, 255))
    run = start(backend, problem, unit_weights(np.full((depth, 1), 127), zero_point=-128))
    (out,) = run(np.full((1, depth), 255, np.float32))
    np.testing.assert_allclose(out, depth * 255**2, rtol=np.sqrt(depth) * 2.0**-23)


@slow
@pytest.mark.parametrize("rounding", ["by_tensor", GRID])
def test_rows_are_rounded_as_onnx_rounds_them_even_beside_a_half(backend, rounding):
    x = np.zeros((70, 32), np.float32)
    x[0, 0], x[-1, -1] = -2.3, 3.7  # the range comes from different blocks
    grid = Grid.spanning(x) if rounding == "by_tensor" else rounding
    halves = np.float32((np.arange(-96, 128) + 0.5) * grid.scale).reshape(-1, 32)
    x[1:22] = np.concatenate([halves, np.nextafter(halves, 9), np.nextafter(halves, -9)])
    run = start(backend, quantised(32, 32, row_rounding=rounding), unit_weights(np.eye(32)))
    np.testing.assert_array_equal(run(x)[0], grid.rounded(x).astype(np.float32))
    np.testing.assert_array_equal(run(0 * x)[0], 0)


@slow
@pytest.mark.parametrize("gated", [False, True])
def test_each_matrix_has_its_own_grid_before_the_bias(backend, gated):
    grids = (Grid(7.0, -9, 200), Grid(4.0, -128, 10)) + (() if gated else (None,))
    options = {"row_rounding": Grid(1.0, -128, 127), "product_grids": grids, "has_bias": True}
    problem = quantised(24, *[20] * len(grids), gated=gated, **options)
    random = np.random.default_rng(0)
    weights = unit_weights(*random.integers(-8, 8, (len(grids), 24, 20)))
    weights |= {f"bias{i}": np.full(20, 0.5, np.float32) for i in range(len(grids))}
    x = random.integers(-9, 9, (19, 24)).astype(np.float32)
    expected = problem.reference([x], weights, {"n": 19})
    np.testing.assert_array_equal(start(backend, problem, weights)(x), expected)


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"integers": IntegerFormat(8, 40, "integer"), "row_rounding": "by_tensor"},
        {"integers": IntegerFormat(4, 16, "integer"), "row_rounding": "by_block"},
    ],
)
def test_scales_follow_the_columns_that_a_rotary_embedding_reorders(backend, options):
    problem = rotated_qkv(40, 3, 1, 16, 8, has_bias=True, **options)
    check(backend, cases.Case("rotated", problem, ({"b": 2, "n": 9},)), "auto")


@slow
def test_the_persistent_form_multiplies_integers(backend):
    problem = quantised(72, 232, 464, zero_points="integer", row_rounding=GRID, has_bias=True)
    candidate = configured(backend, problem, "auto", persistent=1)
    check(backend, cases.Case("wide", problem, cases.rows(150)), "auto", candidate)


@slow
@pytest.mark.parametrize("name", ["nibbles-deep", "bytes-by-block"])
def test_few_rows_take_deep_steps_that_may_reach_past_the_weights(backend, name):
    """The stand-in refuses a load past the end, which TMA would have hidden."""
    case = CASES[f"linear-card-{name}"]
    candidate = everywhere(backend.candidates(case.problem, "auto")[0], 0)
    assert dict(candidate.configs[0])["block_k"] == 128
    check(backend, case, "auto", candidate)
    older = targets.select(f"cuda:{CAPABILITIES.index(80)}", staged=True)
    check(older, case, "auto", everywhere(older.candidates(case.problem, "auto")[0], 0))


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize(("depth", "width"), [(4096, 4096), (1536, 576), (576, 3072)])
def test_few_rows_keep_enough_narrow_weights_in_flight(rows, depth, width):
    backend = targets.select("sm_90")
    problem = quantised(depth, width, bits=4, block=32)
    candidate = backend.candidates(problem, "auto")[0]
    (call,) = backend.template(problem, candidate).schedules(candidate)[0].calls
    blocks = evaluate(product(call.grid), {"n": rows})
    assert blocks >= backend.limits.multiprocessors // 2
    assert call.arguments["tile"]["K"] // 2 >= 32  # bytes of each column: no sector is half read


@slow
@pytest.mark.parametrize("name", INT8_CASES)
def test_int8_loses_nothing_of_operands_that_are_on_its_grid(backend, name):
    case = INT8_CASES[name]
    check(backend, case, "int8", everywhere(backend.candidates(case.problem, "int8")[0]))


def rounded_to_127(matrix, axis):
    scale = np.abs(matrix).max(axis, keepdims=True) / 127
    return np.rint(matrix / scale) * scale


@slow
@pytest.mark.parametrize("problem", [cases.linear(100, 24), quantised(1100, 24)])
def test_int8_rotates_and_gives_each_row_and_column_a_scale(backend, problem):
    case = cases.Case("int8", problem, ())
    (x,), weights = case.inputs({"n": 6}), case.weights()
    x[:, 7] *= 60  # an outlier, as transformers have
    x[1] *= 1e-6
    run = start(backend, problem, weights, "int8")
    (out,), matrix = run(x), problem.matrix(weights, 0)
    rows, columns = hadamard.rotated_columns(x.T).T, hadamard.rotated_columns(matrix)

    def distance(a, b):
        return np.linalg.norm(a - b, axis=1) / np.linalg.norm(b, axis=1)

    # Rounding adds noise of a step over the root of 12 to each element of either side.
    row_steps, column_steps = np.abs(rows).max(1) / 127, np.abs(columns).max(0) / 127
    norm = np.linalg.norm
    noise = np.hypot(row_steps * norm(columns), norm(rows, axis=1) * norm(column_steps)) / 12**0.5
    assert all(norm(out - x @ matrix, axis=1) < 2 * noise)
    # An element beside a half may round the other way, which is far less than all the rounding.
    rounding = distance(out, x @ matrix)
    assert all(distance(out, rounded_to_127(rows, 1) @ rounded_to_127(columns, 0)) < rounding / 10)

    x[0], x[2, 3], x[3, 5] = 0, np.nan, np.inf
    (other,) = run(x)
    assert not other[0].any() and not np.isfinite(other[2:4]).any()
    np.testing.assert_array_equal(other[[1, 4, 5]], out[[1, 4, 5]])


def test_a_candidate_says_int8_only_where_the_kernel_quantises():
    backend = targets.select("sm_90")
    problems = {
        cases.linear(64, 64): "int8",
        quantised(64, 64): "int8",
        quantised(64, 64, bits=4, block=32): "auto",
        cases.attention(32): "auto",
    }
    assert {each: backend.candidates(each, "int8")[0].precision for each in problems} == problems


@pytest.mark.parametrize(
    ("problem", "precision", "share"),
    [
        (cases.linear(384, 384), "int8", 0.26),
        (quantised(384, 384, zero_points="integer", row_rounding="by_tensor"), "auto", 0.26),
        (quantised(384, 384, bits=4, block=32, zero_points="integer"), "auto", 0.17),
    ],
)
def test_weights_stay_narrow(problem, precision, share):
    backend, weights = targets.select("sm_90"), cases.Case("", problem, ()).weights()
    packed = backend.pack(problem, backend.candidates(problem, precision)[0], weights)
    assert sum(array.nbytes for array in packed) <= share * 384 * 384 * 4


def test_layers_that_differ_in_their_grids_share_their_cubins():
    backend = targets.select("sm_90")

    def sources(problem):
        candidate = backend.candidates(problem, "auto")[0]
        schedules = backend.template(problem, candidate).schedules(candidate)
        return [call.specialization(90) for each in schedules for call in each.calls]

    def layer(grid):
        attention = replace(cases.attention(32), score_grid=grid, probability_grid=grid)
        return quantised(64, 64, row_rounding=grid, product_grids=(grid,)), attention

    assert list(map(sources, layer(GRID))) == list(map(sources, layer(Grid(0.5, 0, 255))))


@slow
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_lookup_reads_every_byte_as_its_type(backend, dtype):
    problem = Elementwise(
        inputs=(Tensor(cases.I64, (N,)), Tensor(np.dtype(dtype), (8, 32))),
        outputs=(floats(N, 32),),
        shape=(N, 32),
        operands=(View(0, (1, 0)),),
        steps=(Lookup(View(1, (0, 1)), 0, 32, 8), Step("float32", (1,))),
        results=(2,),
    )
    table, ids = np.arange(256).astype(dtype).reshape(8, 32), np.arange(8)[::-1].copy()
    np.testing.assert_array_equal(start(backend, problem, {})(ids, table)[0], table[ids])
