"""Requests for a whole model: made up, or a client's samples."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from fuseline_kernels.extents import evaluate
from fuseline_kernels.tensors import Array, Sizes
from fuseline_planner.contract.errors import InvalidSample
from fuseline_planner.contract.plan import Shapes
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.probes.cache_lengths import cache_lengths
from fuseline_planner.probes.contents import contents, is_float

Sample: TypeAlias = Mapping[str, npt.ArrayLike]


def shapes_of(feeds: Mapping[str, Array]) -> Shapes:
    return {name: array.shape for name, array in feeds.items()}


def model_inputs(
    graph: SemanticGraph,
    sizes: Sizes,
    rng: np.random.Generator,
    given: Mapping[str, Sequence[int]] | None = None,
) -> dict[str, Array] | None:
    """Inputs of the `given` shapes, else by `sizes`; None if one of them can't be made up."""
    shapes: dict[ir.Value, tuple[int, ...]] = {}
    for value in graph.model.graph.inputs:
        if given and value.name in given:
            shapes[value] = tuple(given[value.name or ""])
        elif _is_required(value):
            if tensor := graph.tensor(value):
                shapes[value] = tuple(evaluate(extent, sizes) for extent in tensor.shape)
            elif value.shape is not None and isinstance(value.type, ir.TensorType):
                # Capture does not follow the sizes of strings.
                shapes[value] = tuple(n if isinstance(n, int) else 1 for n in value.shape)
            else:
                return None
    if any(size < 0 for shape in shapes.values() for size in shape):
        return None
    length = min((shape[1] for shape in shapes.values() if len(shape) > 1), default=1)
    known = cache_lengths(graph, sizes)
    return {
        value.name or "": np.full(shape, known[value], _dtype(value))
        if value in known
        else contents(graph, value, shape, _dtype(value), rng, length)
        for value, shape in shapes.items()
    }


def typed_sample(model: ir.Model, sample: Sample, number: int) -> dict[str, Array]:
    """The sample in the model's own types; raises `InvalidSample`."""
    inputs = {value.name or "": value for value in model.graph.inputs}
    if unknown := [name for name in sample if name not in inputs]:
        raise InvalidSample(
            f"sample {number} has '{unknown[0]}', but the model's inputs are {', '.join(inputs)}"
        )
    if missing := [name for name in inputs if name not in sample and _is_required(inputs[name])]:
        raise InvalidSample(f"sample {number} lacks the input '{missing[0]}'")
    feeds = {}
    for name, data in sample.items():
        dtype = _dtype(inputs[name])
        try:
            given = np.asarray(data)
            with np.errstate(all="ignore"):
                feeds[name] = (
                    given.astype(str).astype(object)
                    if dtype.hasobject
                    else given.astype(dtype, "C")
                )
            intact = dtype.hasobject or is_float(dtype) or np.array_equal(feeds[name], given)
        except (ValueError, TypeError, OverflowError):
            intact = False
        if not intact:
            raise InvalidSample(
                f"'{name}' of sample {number} is not a tensor of {dtype.name} values"
            )
    return feeds


def _is_required(value: ir.Value) -> bool:
    return not (value.is_initializer() or isinstance(value.type, ir.OptionalType))


def _dtype(value: ir.Value) -> np.dtype[np.generic]:
    return (value.dtype or ir.DataType.FLOAT).numpy()
