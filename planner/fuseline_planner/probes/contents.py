"""Makes up the contents of an input from what the model does with it."""

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from fuseline_kernels.tensors import Array, DType
from fuseline_planner.graph.semantic import SemanticGraph

# Operators whose result holds the numbers of their first operand.
_CARRIERS = frozenset(
    {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Tile"}
    | {"Transpose", "Unsqueeze", "Split"}
)


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or "float" in dtype.name  # NumPy does not know ml_dtypes' kinds


def limits(dtype: DType) -> "np.finfo[Any]":
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def mask(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """True for tokens. Along the first axis: padded on the left, on the right, not at all."""
    live = np.ones(shape, bool)
    if live.size == 0 or live.ndim == 0 or shape[-1] < 2:
        return live
    for row, tokens in enumerate(live if live.ndim > 1 else [live]):
        padding = rng.integers(shape[-1] // 4, shape[-1] // 2, endpoint=True) or 1
        if row % 3 == 0:
            tokens[..., :padding] = False
        elif row % 3 == 1:
            tokens[..., -padding:] = False
    return live


def contents(
    graph: SemanticGraph,
    value: ir.Value,
    shape: tuple[int, ...],
    dtype: DType,
    rng: np.random.Generator,
    length: int,
) -> Array:
    """`length` is the value for an input that holds sequence lengths."""
    made: Any
    if dtype.kind in "OSU":
        return np.array(rng.choice(["a", "small", "red", "fox"], shape), object)
    if (rows := _indexed_rows(graph, value)) is not None:
        made = rng.integers(0, max(rows, 1), shape)
    elif dtype.kind == "b" or (value.is_graph_input() and "mask" in (value.name or "").lower()):
        made = mask(shape, rng)
    elif is_float(dtype) and len(shape) <= 1 and np.prod(shape) <= 4:
        made = rng.uniform(0.75, 1.25, shape)  # a tiny float input is usually a rate or a scale
    elif is_float(dtype):
        made = rng.standard_normal(shape, np.float32)
    elif dtype in (np.uint8, np.int8):
        made = rng.integers(0, 256, shape)
    else:
        made = mask(shape, rng) if len(shape) > 1 else np.full(shape, length)
    return np.asarray(made).astype(dtype)


def _indexed_rows(graph: SemanticGraph, value: ir.Value) -> int | None:
    """The size of the smallest axis that the value holds indices into."""
    counts = []
    for node, index in _final_uses(value):
        table = graph.tensor(node.inputs[0]) if node.inputs[0] is not None else None
        if index == 1 and node.op_type in ("Gather", "GatherElements", "GatherND") and table:
            extent = table.shape[node.attributes.get_int("axis") or 0]
            counts.append(extent if isinstance(extent, int) else 1)
    return min(counts, default=None)


def _final_uses(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    pending = [value]
    while pending:
        for node, index in pending.pop().uses():
            if node.op_type in _CARRIERS and index == 0:
                pending.extend(node.outputs)
            else:
                yield node, index
