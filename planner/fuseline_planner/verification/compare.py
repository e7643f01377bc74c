"""Measures how far one result is from another."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fuseline_kernels.tensors import Array
from fuseline_planner.probes.contents import is_float

UNRELATED = 1.0
_CHUNK = 1 << 20  # elements widened to double at a time
_HUGE = 1e30  # a mask's fill value, beside which every other error would vanish


def distance(actual: Any, expected: Any) -> float:
    """Relative L2 error for floats; for other types, the share of elements that differ.

    It is infinite where the shapes differ, or NaN and infinities are not in the same places.
    """
    if isinstance(expected, Mapping):
        if not isinstance(actual, Mapping) or actual.keys() != expected.keys():
            return math.inf
        return distance(*(np.array([side[key] for key in expected]) for side in (actual, expected)))
    if isinstance(expected, list):
        if not isinstance(actual, list) or len(actual) != len(expected):
            return math.inf
        return max(map(distance, actual, expected), default=0.0)
    got, wanted = np.asarray(actual), np.asarray(expected)
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return math.inf
    if not is_float(wanted.dtype):
        return float(np.mean(got != wanted)) if wanted.size else 0.0
    return _float_error(got.reshape(-1), wanted.reshape(-1))


def relative_error(actual: Any, expected: Any) -> float:
    """The distance as reports give it: from 0 (equal) to 1 (nothing in common)."""
    return min(distance(actual, expected), UNRELATED)


def output_errors(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> dict[str, float]:
    """The distance of each expected output."""
    return {
        name: distance(actual[name], wanted) if name in actual else math.inf
        for name, wanted in expected.items()
    }


def non_finite(result: Any) -> set[str]:
    """Which of "NaN" and "an infinity" the result holds."""
    if isinstance(result, Mapping):
        return non_finite(np.array([*result.values()]))
    if isinstance(result, list):
        return set().union(*map(non_finite, result))
    array = np.asarray(result)
    if not is_float(array.dtype) or np.isfinite(array).all():
        return set()
    tests = {"NaN": np.isnan, "an infinity": np.isinf}
    return {kind for kind, test in tests.items() if test(array).any()}


def describe_error(error: float) -> str:
    """Ends a sentence such as "'y' differs from the source model's ..."."""
    if math.isinf(error):
        return "in shape, zeros, NaN or infinities"
    return f"by {error:.1e}"


def _float_error(actual: Array, expected: Array) -> float:
    squares = np.zeros((2, 2))  # (ordinary, huge) by (difference, expected)
    with np.errstate(all="ignore"):
        for start in range(0, expected.size, _CHUNK):
            got, wanted = (
                side[start : start + _CHUNK].astype(float) for side in (actual, expected)
            )
            parts = [(got, wanted)]
            if not np.abs(wanted).max() < _HUGE:
                finite, ordinary = np.isfinite(wanted), np.abs(wanted) < _HUGE
                if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
                    return math.inf
                huge = finite & ~ordinary
                parts = [(got[ordinary], wanted[ordinary]), (got[huge] / wanted[huge], huge[huge])]
            for sums, (one, other) in zip(squares, parts, strict=False):
                sums += np.square(one - other).sum(), np.square(other, dtype=float).sum()
    errors = [
        math.sqrt(difference / norm) if norm and math.isfinite(difference) else math.inf
        for difference, norm in squares.tolist()
        if difference != 0
    ]
    return max(errors, default=0.0)
