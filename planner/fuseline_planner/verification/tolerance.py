"""How much error each precision is allowed, and how much the noise of rounding adds to that."""

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from fuseline_kernels.backend import Backend, Precision
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.rewriting.origins import type_before_widening

_FLOORS = 4  # a correct result is usually off by about one noise floor, and at times by a few
_LOOSEST_BOUND = 0.1  # a looser bound would let wrong results pass too


def bound(tolerance: float, floor: float) -> float:
    """The largest acceptable error."""
    return max(tolerance, _FLOORS * floor)


def says_nothing(tolerance: float, floor: float) -> bool:
    """Whether noise makes the bound so loose that a wrong result would be within it too."""
    return is_too_loose(tolerance, bound(tolerance, floor))


def is_too_loose(tolerance: float, limit: float) -> bool:
    return limit > max(tolerance, _LOOSEST_BOUND)


@dataclass(frozen=True, order=True)
class Rounding:
    ulp: float
    tolerance: float  # relative L2 error of a whole model

    def of_partition(self, tolerance: float | None = None) -> float:
        """A tenth of the model's, but both sides round their result, so no less than two ulps."""
        return max((tolerance or self.tolerance) / 10, 2 * self.ulp)


FP32 = Rounding(2.0**-23, 1e-4)
_FP16 = TF32 = Rounding(2.0**-10, 1e-2)
_BF16 = Rounding(2.0**-7, 3e-2)
_INT8 = Rounding(2.0**-6, 8e-2)  # a step of 7-bit weights, as a share of the largest

_BY_PRECISION = {"fp16": _FP16, "bf16": _BF16, "int8": _INT8}
_BY_TYPE = {"float16": _FP16, "bfloat16": _BF16}


def rounding(
    graph: SemanticGraph, nodes: Iterable[ir.Node], backend: Backend, precision: Precision
) -> Rounding:
    """The coarsest rounding that the nodes meet with, in their own types or on the device."""
    on_device = TF32 if backend.kind == "cuda" and precision == "auto" else FP32
    return max(_BY_PRECISION.get(precision, on_device), own_rounding(graph, nodes))


def own_rounding(graph: SemanticGraph, nodes: Iterable[ir.Node]) -> Rounding:
    """The coarsest rounding among the nodes' own types."""
    nodes = list(nodes)
    values = {value for node in nodes for value in (*node.inputs, *node.outputs) if value}
    types = {tensor.dtype.name for tensor in map(graph.tensor, values) if tensor}
    types |= {graph.stored_type(graph.values[v]).name for v in values if v in graph.values}
    types |= {value.dtype.name.lower() for value in values if value.dtype}
    types |= {narrow.name.lower() for narrow in map(type_before_widening, nodes) if narrow}
    return max((_BY_TYPE.get(name, FP32) for name in types), default=FP32)
