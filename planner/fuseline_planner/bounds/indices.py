"""Computes the indices at which a request reads a table, without the model."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fuseline_kernels.extents import Shape, evaluate
from fuseline_kernels.tensors import Array
from fuseline_planner.contract.bounds import Apply, Elements, IndexStep, ReadInput, Strided

_ALONG_AN_AXIS: dict[str, Callable[..., Array]] = {
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "cumsum": np.cumsum,
}
# By the kind of the operation. Indices that take more than these are not worth computing twice.
FUNCTIONS: dict[str, Callable[..., Array]] = _ALONG_AN_AXIS | {
    "add": np.add,
    "and": np.logical_and,
    "cast": np.asarray,
    "clip": np.clip,
    "equal": np.equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "not": np.logical_not,
    "or": np.logical_or,
    "sub": np.subtract,
    "where": np.where,
}


def compute_indices(
    steps: Sequence[IndexStep], inputs: Mapping[str, Array], sizes: Mapping[str, int]
) -> Array | None:
    """None if the inputs are missing or don't fit each other, which the model itself will tell."""
    results: list[Array] = []
    try:
        for step in steps:
            results.append(_result(step, results, inputs, sizes))
    except (ArithmeticError, LookupError, MemoryError, TypeError, ValueError):
        return None
    return results[-1]


def elements_read(
    steps: Sequence[IndexStep], shape: tuple[int, ...], sizes: Mapping[str, int]
) -> Array:
    """Which elements of an input the indices may come from: one column, say, or else all."""
    moves = [step for step in steps if not (isinstance(step, Apply) and step.function == "cast")]
    places = np.arange(math.prod(shape)).reshape(shape)
    match moves:
        case [ReadInput(), Strided() as view]:
            return np.isin(places, _addresses(view, sizes))
    return np.ones(shape, bool)


def _numbers(extents: Shape, sizes: Mapping[str, int]) -> list[int]:
    return [evaluate(extent, sizes) for extent in extents]


def _addresses(view: Strided, sizes: Mapping[str, int]) -> Array:
    if 0 in (shape := _numbers(view.shape, sizes)):
        return np.zeros(shape, np.int64)  # its other axes may be of any length
    addresses = np.array(evaluate(view.offset, sizes))
    for factor in view.factors:
        extent, stride = _numbers(factor, sizes)
        addresses = addresses[..., None] + np.arange(extent) * stride
    return addresses.reshape(shape)


def _result(
    step: IndexStep, results: Sequence[Array], inputs: Mapping[str, Array], sizes: Mapping[str, int]
) -> Array:
    match step:
        case ReadInput():
            return np.asarray(inputs[step.name])
        case Elements():
            return np.reshape(_numbers(step.elements, sizes), _numbers(step.shape, sizes))
        case Strided():
            addresses = _addresses(step, sizes)
            return addresses if step.operand is None else np.take(results[step.operand], addresses)
        case Apply():
            axis = {"axis": step.axis} if step.function in _ALONG_AN_AXIS else {}
            operands = (results[operand] for operand in step.operands)
            return np.asarray(FUNCTIONS[step.function](*operands, **axis)).astype(step.dtype)
