"""The GEMM core: its buckets, how full they keep a card, its split of K and its persistent form."""

from bisect import bisect_left
from dataclasses import replace
from itertools import pairwise
from math import ceil, prod

import numpy as np
import pytest

from benchmarks.conformance import cases
from benchmarks.conformance.cuda_accuracy import check, everywhere, load_in_ort
from benchmarks.conformance.cuda_cases import CASES, convolution, rotated_qkv
from fuseline_kernels import targets
from fuseline_kernels.cuda.backend import CudaBackend
from fuseline_kernels.cuda.device import Card
from fuseline_kernels.extents import evaluate, substitute
from fuseline_kernels.problems.linear import Linear
from tests.kernels.cuda.machine_code import configured
from tests.kernels.cuda.standin import interpreter


def encoder(width):
    yield cases.linear(width, width, width, width, has_bias=True)
    yield cases.linear(width, width, has_bias=True)
    yield cases.linear(width, 4 * width, has_bias=True, activation="gelu")
    yield cases.linear(4 * width, width, has_bias=True)


def smollm():
    yield rotated_qkv(576, 9, 3, 64, 32)
    yield cases.linear(576, 576)
    yield cases.linear(576, 1536, 1536, gated=True, activation="silu")
    yield cases.linear(1536, 576)
    yield cases.linear(576, 49152)


def images(size, channels, filters, window, stride=1):
    """A convolution of square pictures whose size is fixed, as it is in the exports."""
    pads = (window // 2 if window % 2 else 0,) * 4
    problem = convolution(channels, filters, (window,) * 2, strides=(stride,) * 2, pads=pads)

    def fixed(tensor):
        return replace(
            tensor, shape=tuple(substitute(n, {"n": size, "m": size}) for n in tensor.shape)
        )

    return replace(
        problem, inputs=(fixed(problem.inputs[0]),), outputs=(fixed(problem.outputs[0]),)
    )


def resnet50():
    yield images(224, 3, 64, 7, 2)
    size, channels = 56, 64
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        yield images(size, channels, 4 * width, 1, stride)
        yield images(size, channels, width, 1)
        yield images(size, width, width, 3, stride)
        size, channels = size // stride, 4 * width
        yield images(size, width, channels, 1)
        yield images(size, channels, width, 1)
        yield images(size, width, width, 3)


# Each model's problems, with the lengths of one row of a batch.
MODELS = {
    "minilm": [(problem, (16, 128, 512)) for problem in encoder(384)],
    "vit": [
        *((problem, (197,)) for problem in encoder(768)),
        (images(224, 3, 768, 16, 16), (1,)),
        (cases.linear(768, 1000, has_bias=True), (1,)),
    ],
    "smollm": [(problem, (1, 16, 128, 512)) for problem in smollm()],
    "resnet50": [(each, (1,)) for each in (*resnet50(), cases.linear(2048, 1000, has_bias=True))],
}


def blocks(backend, problem, candidate, sizes):
    """Of the launch that a request of these sizes gets."""
    template = backend.template(problem, candidate)
    schedules = template.schedules(candidate)
    bucket = bisect_left([each.max_rows for each in schedules[:-1]], evaluate(template.rows, sizes))
    (call,) = schedules[bucket].calls
    return prod(evaluate(extent, sizes) for extent in call.grid)


def pieces(problem, sizes):
    """How many blocks the work allows: each has 16 x 32 results, and a depth of 256 or all of it.

    A tensor core takes no fewer rows, and a shorter sum costs less than joining its parts does.
    """
    if isinstance(problem, Linear):
        rows, columns, depth = problem.rows, sum(problem.widths), problem.depth
    else:
        batch, columns, height, width = problem.outputs[0].shape
        rows, depth = batch * height * width, problem.channels * prod(problem.window)
    return ceil(evaluate(rows, sizes) / 16) * ceil(columns / 32) * max(depth // 256, 1)


@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
@pytest.mark.parametrize("model", MODELS)
def test_the_default_gives_half_of_an_h100_a_block_wherever_the_work_allows(model, precision):
    backend = targets.select("sm_90")
    for problem, lengths in MODELS[model]:
        default = backend.candidates(problem, precision)[0]
        for batch in (1, 8, 64):
            for length in lengths:
                flat = isinstance(problem, Linear) and not problem.rotations
                sizes = {"b": batch, "n": length * (batch if flat else 1)}
                wanted = min(132 // 2, pieces(problem, sizes))
                assert blocks(backend, problem, default, sizes) >= wanted, (problem, sizes)


def test_buckets_are_a_factor_of_four_apart_and_share_their_cubins():
    backend, problem = targets.select("sm_90"), cases.linear(1536, 384)
    default = backend.candidates(problem, "auto")[0]
    limits = backend.bucket_limits(problem, default)
    assert {later / earlier for earlier, later in pairwise(limits[:-1])} == {4}
    schedules = backend.template(problem, default).schedules(default)
    assert len(limits) == 6
    assert len({call.specialization(90) for each in schedules for call in each.calls}) <= 4


def test_a_bucket_that_no_request_reaches_is_left_out():
    backend, problem = targets.select("sm_90"), images(56, 64, 64, 3)  # 3,136 rows for each picture
    default = backend.candidates(problem, "auto")[0]
    assert backend.bucket_limits(problem, default) == (4096, 16384, None)


def small_card(backend, multiprocessors):
    limits = replace(backend.limits, multiprocessors=multiprocessors)
    return CudaBackend(Card("small", limits), "staged")


@pytest.mark.slow
def test_the_depth_is_split_in_one_launch_as_far_as_multiprocessors_are_idle(backend, standin):
    case = replace(CASES["linear-split"], sizes=cases.rows(3, 20, 70))
    backend = small_card(backend, 18)
    check(backend, case, "auto", everywhere(backend.candidates(case.problem, "auto")[0], 0))
    assert [launch.grid for launch in standin.launches] == [(3, 6, 1), (6, 3, 1), (15, 1, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["convolution-residual", "convolution-dense-pointwise"])
def test_a_convolution_splits_its_depth(backend, standin, name):
    case = replace(CASES[name], sizes=({"b": 1, "n": 5, "m": 4},))
    check(backend, case, "auto", everywhere(backend.candidates(case.problem, "auto")[0], 0))
    (launch,) = standin.launches
    assert launch.grid[1] > 1


def test_a_split_product_gives_the_same_bits_in_any_order_of_blocks(backend, monkeypatch):
    case = CASES["linear-split"]
    candidate = everywhere(backend.candidates(case.problem, "auto")[0], 0)
    packed = backend.pack(case.problem, candidate, case.weights())
    run = load_in_ort(backend.build(case.problem, candidate), packed)
    inputs = case.inputs({"n": 3})
    expected = run(*inputs)
    for seed in range(3):
        shuffle = np.random.default_rng(seed).permutation
        monkeypatch.setattr(interpreter, "in_order", lambda each, f=shuffle: f(each).tolist())
        for actual, wanted in zip(run(*inputs), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize(
    ("name", "precision", "block_n"),
    [
        ("linear-wide", "auto", 256),
        pytest.param("linear-wide", "fp16", 256, marks=pytest.mark.slow),
        pytest.param("linear-wide-gated", "auto", 256, marks=pytest.mark.slow),
        pytest.param("linear-wide-saved", "bf16", 128, marks=pytest.mark.slow),
    ],
)
def test_each_block_of_the_persistent_form_computes_several_tiles(
    backend, standin, name, precision, block_n
):
    backend, case = small_card(backend, 3), replace(CASES[name], sizes=cases.rows(0, 270))
    candidate = configured(backend, case.problem, precision, persistent=1, block_n=block_n)
    check(backend, case, precision, candidate)
    assert [(each.entry, each.grid) for each in standin.launches] == [
        ("persistent_linear", (3, 1, 1))
    ]


@pytest.mark.parametrize("tma", [0, 1])
def test_tf32_rounds_both_operands_and_fp32_keeps_them(backend, tma):
    problem = cases.linear(32, 32)
    x = np.full((1, 32), 1 + 3 * 2.0**-12, np.float32)  # truncates to 1, and rounds to 1 + 2^-10

    def run(precision, **wanted):
        candidate = configured(backend, problem, precision, **wanted)
        packed = backend.pack(problem, candidate, {"weight0": np.diag(x[0])})
        return load_in_ort(backend.build(problem, candidate), packed)(x)[0]

    np.testing.assert_array_equal(run("auto", tma=tma), np.float32((1 + 2.0**-10) ** 2))
    np.testing.assert_array_equal(run("fp32"), x * x)
