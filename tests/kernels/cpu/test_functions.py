from inspect import signature
from itertools import product

import numpy as np
import pytest

from benchmarks.conformance.accuracy import EPSILON, FUNCTION_ULPS, assert_within, start
from benchmarks.conformance.cases import N, elementwise, floats
from fuseline_kernels.problems.functions import FUNCTIONS
from fuseline_kernels.tensors import View

SPECIAL = [0, -0.0, 1, -1, 0.5, 2, -3, 1e-42, 88.7, -103, 3e38, -3e38, np.inf, -np.inf, np.nan]


def arity(name):
    function = FUNCTIONS[name]
    if name in ("erf", "where"):
        return {"erf": 1, "where": 3}[name]
    return function.nin if isinstance(function, np.ufunc) else len(signature(function).parameters)


def samples(count):
    """All combinations of special values, then ordinary ones, then any bits at all."""
    random = np.random.default_rng(0)
    ordinary = random.standard_normal((count, 20_000)) * np.logspace(-2, 2, 20_000)
    bits = random.integers(0, 2**32, (count, 20_000), np.uint32).view(np.float32)
    parts = [np.array(list(product(SPECIAL, repeat=count))).T, ordinary, bits + np.float32(0)]
    return list(np.hstack(parts).astype(np.float32, order="C"))


def run_steps(backend, inputs, *steps):
    views = tuple(View(slot, (1,)) for slot in range(len(inputs)))
    problem = elementwise((N,), (floats(N),) * len(inputs), views, steps)
    (expected,) = problem.reference(inputs, {}, {"n": len(inputs[0])})
    return start(backend, problem, {})(*inputs)[0], expected


def ulps(values):
    return EPSILON * np.maximum(np.abs(values.astype(float)), np.finfo(np.float32).tiny)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_is_right_to_a_few_ulp_with_nan_and_infinities(backend, name):
    inputs = samples(arity(name))
    actual, expected = run_steps(backend, inputs, (name, *range(len(inputs))))
    # GELU is defined by 1 + erf or 1 + tanh, which cancel, so its error goes by its argument.
    scale = inputs[0] if name.startswith("gelu") else expected
    # SiLU's sigmoid goes subnormal before the product does.
    floor = 100 * ulps(np.float32(0)) if name == "silu" else 0
    assert_within(actual, expected, FUNCTION_ULPS * ulps(scale) + floor, name)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("exponent", [2.0, 3.0, -1.0, 0.5])
def test_a_constant_power_is_that_of_numpy(backend, exponent):
    x = samples(1)[0]
    actual, expected = run_steps(backend, [x[x != -np.inf]], ("pow", 0, exponent), ("neg", 1))
    assert_within(actual, expected, FUNCTION_ULPS * ulps(expected))


def test_a_chain_longer_than_the_register_file_reuses_registers(backend):
    steps = [("add", i, max(0, i - 3)) if i % 2 else ("mul", i, 0.5) for i in range(200)]
    actual, expected = run_steps(backend, [np.arange(1000, dtype=np.float32)], *steps)
    np.testing.assert_array_equal(actual, expected)


def test_round_takes_halves_to_the_even_neighbour(backend):
    x = np.float32([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 0.49999997, 2**23 - 0.5, 2**23 + 1])
    actual, _ = run_steps(backend, [x], ("round", 0))
    assert actual.tobytes() == np.float32([-2, -2, -0.0, 0, 2, 2, 0, 2**23, 2**23 + 1]).tobytes()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("factor", [0.1, 0.25])
@pytest.mark.parametrize("reused", [0, 2, 4])
def test_the_steps_that_round_to_a_grid_give_the_bits_of_fp32(backend, factor, reused):
    scale, factor = (float(np.float32(each)) for each in (0.1, factor))
    x = np.hstack([samples(1)[0], np.float32(np.arange(-200, 200) + 0.5) * scale])
    steps = [("div", 0, scale), ("round", 1), ("max", 2, -100.0), ("min", 3, 155.0)]
    actual, _ = run_steps(backend, [x], *steps, ("mul", 4, factor), ("add", 5, reused))
    nearest = np.rint(x / scale)
    kept = np.clip(nearest, -100, 155)
    np.testing.assert_array_equal(actual, kept * factor + {0: x, 2: nearest, 4: kept}[reused])
