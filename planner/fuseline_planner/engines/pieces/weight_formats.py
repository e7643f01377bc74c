"""Finds the type that a file stores weights in, behind a Cast that widens them."""

from collections.abc import Iterable

from fuseline_kernels.problems.weight_formats import WeightFormat
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.graph.values import Value

_NARROW: dict[str, WeightFormat] = {"float16": "fp16", "bfloat16": "bf16"}


def stored_as(graph: SemanticGraph, weights: Iterable[Value]) -> WeightFormat:
    """The 16-bit format that holds all the weights exactly, or else "fp32"."""
    widened = {(graph.stored_type(weight).name, weight.dtype.name) for weight in weights}
    stored, computed = widened.pop()
    return "fp32" if widened or stored == computed else _NARROW.get(stored, "fp32")
