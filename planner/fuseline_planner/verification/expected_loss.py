"""What a product loses when its kernel chooses how to round it to 8 bits, as under precision int8.

Rounding adds noise to the rows and to the weights. Both come to the same as noise on the rows
alone, so the source nodes, run on noisy rows, show how far a right kernel is from them.
"""

import math
from collections.abc import Callable

import numpy as np

from fuseline_kernels.hadamard import BLOCK
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.tensors import Array
from fuseline_planner.decisions.decision import Candidates
from fuseline_planner.partition.partitions import Call, Partition
from fuseline_planner.probes.contents import is_float
from fuseline_planner.probes.quantised_rows import rows_input
from fuseline_planner.runtime.sessions import Feeds, Outputs

# As a share of the root mean square of the largest block that shares a scale. The coarsest kernel
# has 28 steps for that much, and rounding is off by a step over the root of 12.
_NOISE = 1 / (28 * math.sqrt(12))
# A right kernel loses about as much as the noise does. A small sample may be further off.
_MARGIN, _DEVIATIONS = 2, 4
_ENOUGH_RESULTS, _MOST_RUNS = 128, 32


def lossy_products(partition: Partition, candidates: Candidates, feeds: Feeds) -> list[Call]:
    """The calls whose kernels round in a way that the source nodes can't be made to follow."""
    return [
        call
        for call, candidate in zip(partition.calls, candidates, strict=True)
        if isinstance(call.problem, Linear)
        and (
            (call.problem.row_rounding is None and candidate.precision == "int8")
            or (call.problem.row_rounding == "by_block" and not rows_input(call, feeds))
        )
    ]


def weight_noise(call: Call) -> float:
    """What rounding adds to the noisiest of the call's matrices, as a share of that matrix."""
    problem, weights, shares = call.problem, call.weights(), [0.0]
    assert isinstance(problem, Linear)
    for i in range(len(problem.widths)):
        largest, mean = _mean_squares(problem.matrix(weights, i).T)
        if 0 < mean.sum() < math.inf:
            shares.append(math.sqrt(largest.sum() / mean.sum()))
    return _NOISE * max(shares)


def loss_limits(
    source: Callable[[Feeds], Outputs | None],
    feeds: Feeds,
    expected: Outputs,
    weight_noises: dict[Call, float],
    rng: np.random.Generator,
) -> dict[str, float]:
    """For each output, the largest error that rounding explains."""
    squares = {name: np.zeros(result.shape) for name, result in expected.items()}
    runs = 0
    with np.errstate(all="ignore"):
        while runs < _MOST_RUNS and runs * min(map(_count, squares.values())) < _ENOUGH_RESULTS:
            runs += 1
            for name, moved in (source(_noisy(feeds, weight_noises, rng)) or {}).items():
                squares[name] += _finite(np.square(moved.astype(float) - expected[name]))
        norms = {name: _finite(np.square(x, dtype=float)).sum() for name, x in expected.items()}
    return {
        name: math.sqrt(total.sum() / runs / norms[name])
        * (_MARGIN + _DEVIATIONS / math.sqrt(_count(total)))
        if norms[name]
        else math.inf
        for name, total in squares.items()
    }


def _noisy(feeds: Feeds, weight_noises: dict[Call, float], rng: np.random.Generator) -> Feeds:
    result = dict(feeds)
    for call, share in weight_noises.items():
        assert isinstance(call.problem, Linear)
        if name := rows_input(call, feeds):
            result[name] = _with_noise(feeds[name], call.problem.depth, share, rng)
        else:  # the rows are some view of an input
            floats = {n: x for n, x in feeds.items() if is_float(x.dtype) and x.ndim and x.size}
            result |= {n: _with_noise(x, x.shape[-1], share, rng) for n, x in floats.items()}
    return result


def _with_noise(x: Array, depth: int, weight_noise: float, rng: np.random.Generator) -> Array:
    rows = x.reshape(-1, depth).astype(np.float32)
    largest, mean = _mean_squares(rows)
    deviation = np.sqrt(_NOISE**2 * largest + weight_noise**2 * mean)
    noisy = rows + deviation[:, None] * rng.standard_normal(rows.shape, np.float32)
    return np.asarray(noisy.reshape(x.shape), x.dtype)


def _mean_squares(rows: Array) -> tuple[Array, Array]:
    """Of each row's largest block, and of the whole row."""
    depth = rows.shape[1]
    blocks = (rows[:, start : start + BLOCK].astype(float) for start in range(0, depth, BLOCK))
    sums = np.array([np.einsum("rk,rk->r", block, block) for block in blocks])
    return sums.max(0) / min(depth, BLOCK), sums.sum(0) / depth


def _count(squares: Array) -> float:
    """How many equal terms would make a sum that is as steady as the sum of these."""
    total = squares.sum()
    return float(1 / np.square(squares / total).sum()) if total else 1.0


def _finite(x: Array) -> Array:
    return np.nan_to_num(x, nan=0, posinf=0)
