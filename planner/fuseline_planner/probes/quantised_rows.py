"""Adapts a partition's test inputs to a product that quantises its rows."""

from collections.abc import Iterator, Mapping

import numpy as np

from fuseline_kernels import hadamard
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.problems.quantisation import Grid, rounded_rows
from fuseline_kernels.tensors import Array
from fuseline_planner.partition.partitions import Call, Partition
from fuseline_planner.probes.contents import is_float

_LOPSIDED = 3  # rows from -1 to this have a zero point that is neither a tie nor the middle


def rows_input(call: Call, feeds: Mapping[str, Array]) -> str | None:
    """The name of the input that is a product's rows, with nothing else between them."""
    problem = call.problem
    if not isinstance(problem, Linear) or problem.x.slot in call.derived:
        return None
    name = call.inputs[problem.x.slot].name or ""
    x = feeds.get(name)
    if x is None or not (x.size and x.ndim and is_float(x.dtype)):
        return None
    return None if problem.depth % x.shape[-1] or x.size % problem.depth else name


def rounded_by_block(partition: Partition, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """Where a kernel may round its rows by block or not, they are rounded beforehand.

    Rounding them again changes nothing, so either kernel must give the one answer.
    """
    result = dict(feeds)
    for problem, name in _products(partition, feeds):
        if problem.integers and problem.row_rounding == "by_block":
            x = feeds[name]
            with np.errstate(all="ignore"):  # a real run's activations may not be finite
                rows = rounded_rows(
                    x.reshape(-1, problem.depth), "by_block", problem.integers.block
                )
            result[name] = rows.reshape(x.shape).astype(x.dtype)
    return result


def at_extremes(
    partition: Partition, feeds: Mapping[str, Array], rng: np.random.Generator, *, rotates: bool
) -> dict[str, Array] | None:
    """With rows at the ends of their integers' range; None if no product rounds its rows.

    Normal numbers seldom make a sum saturate, and they let a wrong zero point cancel.
    """
    changed = {}
    for problem, name in _products(partition, feeds):
        x, rounding = feeds[name], problem.row_rounding
        shape = (x.size // problem.depth, problem.depth)
        if isinstance(rounding, Grid):
            rows = _ends(shape, rounding.lowest, rounding.highest, rng) * rounding.scale
        elif rounding:
            rows = _ends(shape, -1, _LOPSIDED if rounding == "by_tensor" else 1, rng)
        elif rotates:
            rows = _ends_once_rotated(shape, rng)
        else:
            continue
        changed[name] = rows.reshape(x.shape).astype(x.dtype)
    return {**feeds, **changed} if changed else None


def _products(partition: Partition, feeds: Mapping[str, Array]) -> Iterator[tuple[Linear, str]]:
    for call in partition.calls:
        if isinstance(call.problem, Linear) and (name := rows_input(call, feeds)):
            yield call.problem, name


def _ends(shape: tuple[int, int], low: float, high: float, rng: np.random.Generator) -> Array:
    """The rows take turns: all high, all low, either at random, and anywhere between."""
    rows = rng.choice([float(low), float(high)], shape)
    rows[0::4], rows[1::4] = high, low
    rows[3::4] = rng.uniform(low, high, rows[3::4].shape)
    return rows


def _ends_once_rotated(shape: tuple[int, int], rng: np.random.Generator) -> Array:
    count, depth = shape
    padded = (count, depth + -depth % hadamard.BLOCK)
    # Equal numbers would all be rounded the same way, which is no noise.
    rotated = _ends(padded, -1, 1, rng) * rng.uniform(0.75, 1, padded)
    rows = rotated.reshape(-1, hadamard.BLOCK) @ hadamard.rotation().T
    return np.asarray(rows.reshape(padded)[:, :depth])
