"""Expands ONNX Runtime's fused operators (com.microsoft), and QLinearMatMul, into plain ones.

The engines then need no second spelling. Lowering puts a fused node back where no kernel of ours
took its place, so expanding never makes a model slower.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from fuseline_kernels.tensors import Tensor
from fuseline_planner.rewriting.fused import OPERATORS
from fuseline_planner.rewriting.fused.node import Computed, FusedNode, NotExpandable
from fuseline_planner.rewriting.names import Names
from fuseline_planner.rewriting.opsets import OLDEST_OPSET
from fuseline_planner.rewriting.origins import Expansion, mark_expanded
from fuseline_planner.rewriting.quantised.patterns import follows_convolution


class Unexpanded(NamedTuple):
    engine: str  # the one that would have fused it
    node: str
    reason: str


def fused_nodes(model: ir.Model) -> list[ir.Node]:
    """The nodes to expand. Quantised nodes between convolutions stay: ORT runs those best."""
    return [
        node
        for node in model.graph
        if node.op_type in OPERATORS and node.domain == OPERATORS[node.op_type].domain
        if not (node.op_type.startswith("QLinear") and follows_convolution(node))
    ]


def expand(model: ir.Model, tensor_of: Callable[[ir.Value], Tensor | None]) -> list[Unexpanded]:
    """Changes the model in place. A node that has a feature which we can't spell stays as it is."""
    names, left = Names(model), []
    computed: Computed = {}
    nodes = fused_nodes(model)
    tensors = {node: [tensor_of(x) if x else None for x in node.inputs] for node in nodes}
    for node in nodes:
        operator = OPERATORS[node.op_type]
        fused = FusedNode(node, operator.inputs, tensors[node], names, computed)
        try:
            fused.require_opset(OLDEST_OPSET)
            results = operator.expand(fused)
            fused.check_all_read(results)
        except NotExpandable as refusal:
            fused.discard()
            label = f"{node.domain} {node.op_type}".lstrip()
            reason = f"this {label} stays with ONNX Runtime: {refusal}"
            left.append(Unexpanded(operator.engine, node.name or "", reason))
        else:
            _replace(node, fused, fused.finish(results))
    return left


def _replace(node: ir.Node, fused: FusedNode, results: Mapping[int, ir.Value]) -> None:
    graph, inputs = node.graph, tuple(node.inputs)
    assert graph is not None
    for constant in fused.constants:
        graph.register_initializer(constant)
    used = {i: results[i] for i in range(len(node.outputs)) if fused.is_used(i)}
    old = [node.outputs[i] for i in used]
    ir.convenience.replace_nodes_and_values(graph, node, [node], fused.nodes, old, [*used.values()])
    outputs = tuple(used.get(i) for i in range(len(node.outputs)))
    mark_expanded(fused.nodes, Expansion(node, inputs, outputs))
