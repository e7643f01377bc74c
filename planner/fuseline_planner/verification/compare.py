"""How far one result is from another, from 0 (equal) to 1 (nothing in common)."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fuseline_kernels.tensors import Array
from fuseline_planner.probes.contents import is_float, limits

UNRELATED = 1.0
_CHUNK = 1 << 20  # elements widened to double at a time
_HUGE = 1e30  # a mask's fill value, beside which every other error would vanish


def relative_error(actual: Any, expected: Any) -> float:
    """L2 for floats, where NaN and infinities must coincide; else the share that differs."""
    if isinstance(expected, Mapping):
        if not isinstance(actual, Mapping) or actual.keys() != expected.keys():
            return UNRELATED
        return relative_error(
            *(np.array([side[key] for key in expected]) for side in (actual, expected))
        )
    if isinstance(expected, list):
        if not isinstance(actual, list) or len(actual) != len(expected):
            return UNRELATED
        return max(map(relative_error, actual, expected), default=0.0)
    got, wanted = np.asarray(actual), np.asarray(expected)
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return UNRELATED
    if not is_float(wanted.dtype):
        return float(np.mean(got != wanted)) if wanted.size else 0.0
    return _float_error(got.reshape(-1), wanted.reshape(-1))


def output_errors(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> dict[str, float]:
    return {
        name: relative_error(actual[name], wanted) if name in actual else UNRELATED
        for name, wanted in expected.items()
    }


def nudged(feeds: Mapping[str, Array], rng: np.random.Generator, ulp: float) -> dict[str, Array]:
    """Each float moved up or down by `ulp` of itself, or by its type's if that is more.

    Whole numbers stay: they are masks, counts and fill values, which nothing has rounded.
    """

    def nudge(array: Array) -> Array:
        if not is_float(array.dtype):
            return array
        wide = array.astype(float)
        step = max(ulp, float(limits(array.dtype).eps))
        with np.errstate(all="ignore"):
            moved = wide * (1 + rng.choice([-step, step], array.shape))
            return np.where(wide == np.round(wide), wide, moved).astype(array.dtype)

    return {name: nudge(array) for name, array in feeds.items()}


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
                    return UNRELATED
                huge = finite & ~ordinary
                parts = [(got[ordinary], wanted[ordinary]), (got[huge] / wanted[huge], huge[huge])]
            for sums, (one, other) in zip(squares, parts, strict=False):
                sums += np.square(one - other).sum(), np.square(other, dtype=float).sum()
    errors = [
        math.sqrt(difference / norm) if difference < norm else UNRELATED
        for difference, norm in squares.tolist()
        if difference != 0
    ]
    return max(errors, default=0.0)
