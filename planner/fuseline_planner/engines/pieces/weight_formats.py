"""Finds the type that a file stores weights in, behind a Cast that widens them."""

from collections.abc import Iterable

import onnx_ir as ir

from fuseline_kernels.problems.weight_formats import WeightFormat
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.graph.values import Value

_NARROW: dict[str, WeightFormat] = {"float16": "fp16", "bfloat16": "bf16"}


def stored_as(graph: SemanticGraph, weights: Iterable[Value]) -> WeightFormat:
    """The narrow format that holds all of them exactly, if there is one."""
    formats = {_format(graph, weight.root) for weight in weights}
    return formats.pop() if len(formats) == 1 else "fp32"


def _format(graph: SemanticGraph, root: Value) -> WeightFormat:
    cast = root.source.producer() if isinstance(root.source, ir.Value) else None
    stored = cast.inputs[0] if cast is not None and cast.op_type == "Cast" else None
    if stored is None or root.dtype.name in _NARROW:
        return "fp32"
    return _NARROW.get(graph.values[stored].dtype.name, "fp32")
