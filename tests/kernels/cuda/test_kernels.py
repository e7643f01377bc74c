"""Every kernel against its reference, through ORT, the launcher and the stand-in driver."""

import inspect
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.conformance import cases
from benchmarks.conformance.accuracy import EPSILON, FUNCTION_ULPS, assert_within
from benchmarks.conformance.cases import BOOL, LOWEST, B, M, N, floats
from benchmarks.conformance.cuda_accuracy import check, everywhere, load_in_ort
from benchmarks.conformance.cuda_cases import CASES
from fuseline_kernels import targets
from fuseline_kernels.cuda.templates.template import FLOATS, retyped
from fuseline_kernels.problems.attention import Bias, Hide
from fuseline_kernels.problems.functions import FUNCTIONS
from fuseline_kernels.tensors import Tensor, View
from tests.kernels.cuda.standin import CAPABILITIES

ONE_OF_EACH = [
    "linear-aligned",
    "norm-saved",
    "attention-head-80",
    "paged-window",
    "rotary-interleaved-partial",
    "routing-top-5",
    "experts-stray",
    "convolution-residual",
    "preprocess-half_pixel",
    "elementwise-several",
]
QUICK = {
    *((name, precision) for name in ONE_OF_EACH for precision in ("auto", "fp16", "bf16")),
    *((name, "auto") for name in ("linear-gated-bias", "linear-saved", "convolution-stem")),
    *((name, "auto") for name in ("attention-empty-rows-3e+38", "attention-band-bias")),
    *((name, "auto") for name in ("linear-rotated-split-partial", "elementwise-embedding")),
    *((name, "auto") for name in ("elementwise-appended", "elementwise-integers", "pooling-max")),
    *((name, "auto") for name in ("pooling-global", "reduction-mean")),
    *((name, "fp32") for name in ("linear-several", "attention-plain", "norm-large-mean")),
}


def suite(name, precision):
    if (name, precision) in QUICK:
        return ()
    return pytest.mark.slow if precision == "auto" else pytest.mark.exhaustive


def start(backend, problem, precision="auto", weights=None, bucket=-1):
    candidate = everywhere(backend.candidates(problem, precision)[0], bucket)
    packed = backend.pack(problem, candidate, weights or {})
    return load_in_ort(backend.build(problem, candidate), packed)


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(name, precision, marks=suite(name, precision))
        for name in CASES
        for precision in ("auto", "fp32", "fp16", "bf16")
    ],
)
def test_kernel_matches_its_reference(backend, standin, name, precision):
    case = CASES[name]
    check(backend, case, precision, everywhere(backend.candidates(case.problem, precision)[0]))
    assert standin.launches


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    "name", [*ONE_OF_EACH, "linear-split-gated", "linear-rotated-split-partial"]
)
def test_every_configuration_matches_the_reference(standin, name, capability):
    backend = targets.select(f"cuda:{CAPABILITIES.index(capability)}", staged=True)
    case = replace(CASES[name], sizes=CASES[name].sizes[-2:])
    offered = backend.candidates(case.problem, "fp16")
    each = {everywhere(one, bucket) for one in offered for bucket in range(len(one.configs))}
    backend.prepare((case.problem, candidate) for candidate in each)
    for candidate in each:
        check(backend, case, "fp16", candidate)


@pytest.mark.parametrize("name", ["linear-aligned", "attention-head-80"])
def test_a_model_in_fp16_keeps_its_type_by_default(backend, name):
    problem = CASES[name].problem
    tensors = {
        each: retyped(getattr(problem, each), FLOATS["fp16"]) for each in ("inputs", "outputs")
    }
    halved = replace(problem, **tensors)
    own, asked = (
        backend.build(each, everywhere(backend.candidates(each, precision)[0]))
        for each, precision in ((halved, "auto"), (problem, "fp16"))
    )
    assert own == asked


def test_a_residual_stream_past_fp16_is_kept(backend):
    problem = cases.norm(37, centred=False, residual=(B, N), saves_sum=True)
    x, stream = np.ones((1, 1, 37), np.float16), np.full((1, 1, 37), 1e5, np.float32)
    out, total = start(backend, problem, "fp16", {"scale": np.ones(37)})(x, stream)
    np.testing.assert_array_equal(total, stream + 1)
    np.testing.assert_array_equal(out, x)


@pytest.mark.parametrize("form", ["causal", "keep", "bias"])
def test_tiles_of_dead_keys_are_never_read(backend, form):
    """The padding lies beyond the first stretch that the kernel surveys."""
    keys, view = 1100, View(3, (M, 0, 0, 0, 1))
    live = (np.arange(keys) >= (0 if form == "causal" else 128)) & (np.arange(keys) < 1024)
    mask, tensor, array = {
        "causal": (Hide(None, 1023, LOWEST), floats(B, M), np.zeros(keys, np.float32)),
        "keep": (Hide(view, None, -np.inf), Tensor(BOOL, (B, M)), live),
        "bias": (Bias(view), floats(B, M), np.where(live, 0, LOWEST).astype(np.float32)),
    }[form]
    run = start(backend, cases.attention(8, mask, extra=(tensor,)))
    zeros = np.zeros((1, keys, 16), np.float32)
    v = zeros + np.where(live, np.arange(keys), np.nan)[:, None].astype(np.float32)
    (out,) = run(zeros[:, :1], zeros, v, array[None])
    np.testing.assert_allclose(out, np.arange(keys)[live].mean(), rtol=EPSILON * FUNCTION_ULPS)


def test_a_router_given_nan_still_names_distinct_experts(backend):
    case = CASES["routing-top-5"]
    run = start(backend, case.problem, weights=case.weights())
    shares, indices = run(np.full((1, 20), np.nan, np.float32))
    assert np.isnan(shares).all()
    assert indices.tolist() == [[0, 1, 2, 3, 4]]


def _arity(name):
    function = FUNCTIONS[name]
    if name in ("where", "erf"):
        return 3 if name == "where" else 1
    return getattr(function, "nin", None) or len(inspect.signature(function).parameters)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_function_matches_numpy_with_nan_and_infinities(backend):
    values = np.float32([0, -0.0, 1, -1, 0.3, -2.5, 3, 11, -30, np.inf, -np.inf, np.nan])
    inputs = [each.ravel() for each in np.meshgrid(values, values, values[:3])]
    steps = [(name, *range(_arity(name))) for name in FUNCTIONS] + [
        ("pow", 0, 2.0),
        ("pow", 0, 3.0),
    ]
    operands = tuple(View(slot, (1,)) for slot in range(3))
    results = tuple(range(3, 3 + len(steps)))
    problem = cases.elementwise((N,), (floats(N),) * 3, operands, steps, results)
    expected = problem.reference(inputs, {}, {"n": len(inputs[0])})
    for step, actual, wanted in zip(steps, start(backend, problem)(*inputs), expected, strict=True):
        # GELU's 1 + erf and 1 + tanh cancel, so its error goes by its argument.
        size = np.abs(inputs[0] if step[0].startswith("gelu") else wanted)
        assert_within(actual, wanted, FUNCTION_ULPS * EPSILON * size, step)
