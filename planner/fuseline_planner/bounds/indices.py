"""Computes the indices at which a request reads a table, without the model."""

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
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None
    return results[-1]


def _result(
    step: IndexStep, results: Sequence[Array], inputs: Mapping[str, Array], sizes: Mapping[str, int]
) -> Array:
    def numbers(extents: Shape) -> list[int]:
        return [evaluate(extent, sizes) for extent in extents]

    match step:
        case ReadInput():
            return np.asarray(inputs[step.name])
        case Elements():
            return np.reshape(numbers(step.elements), numbers(step.shape))
        case Strided():
            addresses = np.array(evaluate(step.offset, sizes))
            for extent, stride in map(numbers, step.factors):
                addresses = addresses[..., None] + np.arange(extent) * stride
            addresses = addresses.reshape(numbers(step.shape))
            return addresses if step.operand is None else np.take(results[step.operand], addresses)
        case Apply():
            axis = {"axis": step.axis} if step.function in _ALONG_AN_AXIS else {}
            operands = (results[operand] for operand in step.operands)
            return np.asarray(FUNCTIONS[step.function](*operands, **axis)).astype(step.dtype)
