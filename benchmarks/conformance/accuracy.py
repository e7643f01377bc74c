"""How far rounding may move each element, and the check that holds a back end to that."""

from dataclasses import replace
from math import sqrt

import numpy as np

from benchmarks.conformance.harness import load
from fuseline_kernels.extents import evaluate
from fuseline_kernels.problems.attention import Attention
from fuseline_kernels.problems.convolution import Convolution
from fuseline_kernels.problems.experts import Experts, Routing
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.problems.norm import Norm
from fuseline_kernels.problems.paged_attention import PagedAttention
from fuseline_kernels.problems.vision import Preprocess

EPSILON = float(np.finfo(np.float32).eps)
FUNCTION_ULPS = 4  # what one vector exp, erf or division may be off by


def largest(array):
    return float(np.abs(array[np.isfinite(array)].astype(float)).max(initial=0))


def _magnitudes(problem, inputs, weights, sizes):
    plain = replace(problem, activation="identity")
    if getattr(problem, "integers", None):
        matrices = {f"weight{i}": problem.matrix(weights, i) for i in range(len(problem.widths))}
        weights = {**weights, **matrices}
        plain = replace(plain, integers=None, row_rounding=None, product_grids=())
    inputs, weights = list(map(np.abs, inputs)), {k: np.abs(w) for k, w in weights.items()}
    found = plain.reference(inputs, weights, sizes)
    # A rotation subtracts one member's sine term and adds the other's, so try both signs.
    if sines := {rotation.sin.slot for rotation in getattr(problem, "rotations", ())}:
        mirrored = [-each if slot in sines else each for slot, each in enumerate(inputs)]
        return list(map(np.maximum, found, plain.reference(mirrored, weights, sizes)))
    return found


def roundings(problem, inputs, weights, sizes, expected):
    """Each output's allowed error, in epsilons. A sum of n terms errs by sqrt(n) of their sizes."""
    match problem:
        case Linear() | Convolution() | Experts():
            # No activation is much steeper than 1, so the same problem on magnitudes bounds it.
            magnitudes = _magnitudes(problem, inputs, weights, sizes)
            if isinstance(problem, Convolution):
                terms = problem.channels * np.prod(problem.window)
            else:
                terms = problem.depth + getattr(problem, "hidden", 0)
            return [(sqrt(terms) + FUNCTION_ULPS) * each.astype(float) for each in magnitudes]
        case Attention():
            q, k = (np.abs(inputs[view.slot]).astype(float) for view in (problem.q, problem.k))
            score = problem.scale * sqrt(problem.head_size) * largest(q) * largest(k)
            terms = sqrt(evaluate(problem.keys, sizes)) + FUNCTION_ULPS
            return [(score + terms) * largest(inputs[problem.v.slot])]
        case PagedAttention():
            size = max(map(largest, inputs[: problem.cache + 1]))
            score = problem.scale * sqrt(problem.head_size) * size**2
            return [(score + sqrt(largest(inputs[-1])) + FUNCTION_ULPS) * size]
        case Routing():
            logits = np.abs(inputs[0]).reshape(-1, problem.depth) @ np.abs(weights["weight"])
            return [sqrt(problem.depth) * largest(logits) + FUNCTION_ULPS, 0]
        case Norm():
            return [(sqrt(problem.width) + FUNCTION_ULPS) * largest(expected[0]), 0][
                : len(expected)
            ]
        case Preprocess():
            span = largest(inputs[0]) * largest(weights["scale"]) + largest(weights["shift"])
            return [FUNCTION_ULPS * span]
        case _:
            return [FUNCTION_ULPS * largest(each) for each in expected]


def assert_within(actual, expected, allowed, label=""):
    """NaN and infinities must match exactly. A failure names the worst element."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    actual, expected = actual.astype(float), expected.astype(float)
    with np.errstate(all="ignore"):
        same = (actual == expected) | np.isnan(actual) & np.isnan(expected)
        excess = np.where(same, 0, np.nan_to_num(np.abs(actual - expected) / allowed, nan=np.inf))
    if excess.max(initial=0) > 1:
        at = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
        raise AssertionError(
            f"{label}: {(excess > 1).sum()} of {excess.size} elements are off; the worst, at {at}, "
            f"is {actual[at]} for {expected[at]}: {excess[at]:.3g} times what rounding allows"
        )


def start(backend, problem, weights, precision="fp32", **options):
    """The back end's default candidate, loaded in ORT."""
    candidate = backend.candidates(problem, precision)[0]
    program = backend.build(problem, candidate)
    return load(program, backend.pack(problem, candidate, weights), **options)


def check(backend, case, precision="fp32", epsilon=EPSILON):
    problem, weights = case.problem, case.weights()
    run = start(backend, problem, weights, precision)
    for sizes in case.sizes:
        inputs = case.inputs(sizes)
        expected = problem.reference([each.copy() for each in inputs], weights, sizes)
        allowed = roundings(problem, inputs, weights, sizes, expected)
        for slot, each in enumerate(zip(run(*inputs), expected, allowed, strict=True)):
            actual, wanted, bound = each
            assert_within(actual, wanted, bound * epsilon, f"{case}, output {slot}, {sizes}")
