"""Finds the outputs that a rounding error can move by much more than itself."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.loading.normalise import subgraphs
from fuseline_planner.probes.contents import is_float
from fuseline_planner.rewriting.quantised.patterns import INT8_ACCURACY_LEVEL

_RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform"}
    | {"RandomUniformLike"}
)
_DISCONTINUOUS = frozenset(
    {"ArgMax", "ArgMin", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "Less"}
    | {"LessOrEqual", "Mod", "MoE", "NonMaxSuppression", "NonZero", "Round", "Sign", "TopK"}
)


@dataclass(frozen=True)
class Sensitivity:
    """Names of the model's outputs."""

    random: set[str]  # behind a random operator
    quantised: set[str]  # behind an operator that quantises activations
    discontinuous: set[str]  # behind either, or behind a choice that a near tie can turn


def sensitivity(graph: SemanticGraph) -> Sensitivity:
    random, quantised = _outputs_behind(graph, _is_random), _outputs_behind(graph, quantises)
    chosen = _outputs_behind(graph, lambda node: is_discontinuous(graph, node))
    return Sensitivity(random, quantised, random | quantised | chosen)


def is_discontinuous(graph: SemanticGraph, node: ir.Node) -> bool:
    """Whether the node's result jumps as a float operand moves."""
    if node.op_type not in _DISCONTINUOUS and node.op_type != "Cast":
        return False
    operand, result = (graph.tensor(v) if v else None for v in (node.inputs[0], node.outputs[0]))
    if node.op_type == "Cast":
        return bool(operand and result and is_float(operand.dtype) and not is_float(result.dtype))
    return operand is None or is_float(operand.dtype)


def _is_random(node: ir.Node) -> bool:
    if node.op_type == "Dropout":
        training = node.inputs[2] if len(node.inputs) > 2 else None
        return training is not None and (
            training.const_value is None or bool(training.const_value.numpy().any())
        )
    return node.op_type in _RANDOM


def quantises(node: ir.Node) -> bool:
    prefixes = ("Quantize", "DynamicQuantize", "QLinear", "QAttention")
    return may_round_rows(node) or node.op_type.startswith(prefixes)


def may_round_rows(node: ir.Node) -> bool:
    is_by_block = node.op_type == "MatMulNBits"
    return is_by_block and node.attributes.get_int("accuracy_level") == INT8_ACCURACY_LEVEL


def _outputs_behind(graph: SemanticGraph, starts: Callable[[ir.Node], bool]) -> set[str]:
    reached: set[ir.Value | None] = set()
    for node in graph.model.graph:
        within = [node, *(inner for body in subgraphs(node) for inner in body.all_nodes())]
        if any(starts(one) or not reached.isdisjoint(one.inputs) for one in within):
            reached.update(node.outputs)
    return {value.name or "" for value in graph.model.graph.outputs if value in reached}
