"""Refuses, without running it, a model that plainly can't answer any request.

Only the main graph is read: every run reaches all of its nodes. What this can't see meets the
build's limits on time and memory.
"""

import math

import onnx_ir as ir

from fuseline_kernels.extents import evaluate
from fuseline_planner.contract.errors import ModelTooLarge, UnsupportedModel, quoted
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.probes.sizes import Scale, Sizer

_ENDLESS_TRIPS = 1 << 40  # days, at a microsecond each; exporters write "no bound" as 2**63 - 1


def check_feasible(graph: SemanticGraph, sizer: Sizer, tensor_bytes: int) -> None:
    least = sizer.assign(Scale(1, 1))
    for node in graph.model.graph:
        if (node.domain, node.op_type) == ("", "Loop") and _is_endless(node):
            raise UnsupportedModel(
                f"the Loop {quoted(node.name)} never ends; give it a trip count, or a condition"
                " that can become false"
            )
        for tensor in filter(None, map(graph.tensor, node.outputs)):
            shape = [max(evaluate(extent, least), 0) for extent in tensor.shape]
            if (size := math.prod(shape) * tensor.dtype.itemsize) > tensor_bytes:
                raise ModelTooLarge(
                    f"the {node.op_type} node {quoted(node.name)} makes a tensor of"
                    f" {size >> 20:,} MiB even for the smallest input, and a build may use"
                    f" {tensor_bytes >> 20:,} MiB; check its shape, or raise"
                    " FUSELINE_MAX_BUILD_BYTES"
                )


def _is_endless(loop: ir.Node) -> bool:
    trips, start, *_ = (*loop.inputs, None, None)
    body = loop.attributes["body"].as_graph()
    again = _origin(body.outputs[0])
    return (
        (trips is None or _constant(trips) >= _ENDLESS_TRIPS)
        and (start is None or bool(_constant(start)))
        and (again is body.inputs[1] or bool(_constant(again)))
    )


def _origin(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and node.op_type == "Identity" and node.inputs[0]:
        value = node.inputs[0]
    return value


def _constant(value: ir.Value) -> int:
    """A scalar's value, or 0 if a request may decide it."""
    value = _origin(value)
    tensor = None if value.is_graph_input() else ir.convenience.get_const_tensor(value)
    return int(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else 0
