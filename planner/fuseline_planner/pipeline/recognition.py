"""From a loaded model to its semantic graph and its partitions."""

import gc
from dataclasses import replace
from typing import Literal

import onnx_ir as ir

from fuseline_planner.engines import ENGINES
from fuseline_planner.graph.capture import capture, scalars_of, tensors_of
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.partition.partitioner import partition
from fuseline_planner.partition.partitions import NearMiss, Partitioning
from fuseline_planner.rewriting.expanding import expand, fused_nodes
from fuseline_planner.rewriting.origins import copy_to_rewrite, expansion_of
from fuseline_planner.rewriting.quantised.domains import use_standard_domain
from fuseline_planner.rewriting.quantised.moving import move_roundings
from fuseline_planner.rewriting.quantised.unrounding import unround
from fuseline_planner.rewriting.tied_tables import round_tied_tables, tied_tables
from fuseline_planner.rewriting.widening import can_widen, widen

_QUANTISED = ("DequantizeLinear", "MatMulInteger", "MatMulNBits")


def recognise(
    model: ir.Model,
    target: Literal["cpu", "cuda"] = "cpu",
    *,
    rounds_activations: bool = True,
    rounds_tables: bool = False,
) -> tuple[SemanticGraph, Partitioning]:
    """Leaves the model unchanged. The graph's own model may be a rewritten copy.

    Without `rounds_activations`, that copy lacks the rounding that a quantised file asks for.
    With `rounds_tables`, it has its tied embedding tables in 8 bits.
    """
    # Nearly all that is made here stays, so the collector's passes over it find nothing. They took
    # a quarter of the time at 48,000 nodes, and their share grows with the graph.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        rewritten, misses = _rewritten(model, target, rounds_activations, rounds_tables)
        graph = capture(rewritten)
        found = partition(graph, ENGINES, target)
        fused = {n.name: e.node.name for n in rewritten.graph if (e := expansion_of(n))}
        misses += [replace(m, node=fused.get(m.node) or m.node) for m in found.near_misses]
        return graph, replace(found, near_misses=tuple(misses))
    finally:
        if was_collecting:
            gc.enable()


def _has(model: ir.Model, *op_types: str) -> bool:
    return any(node.op_type in op_types for node in model.graph)


def _rewritten(
    model: ir.Model, target: Literal["cpu", "cuda"], rounds_activations: bool, rounds_tables: bool
) -> tuple[ir.Model, list[NearMiss]]:
    widens = target == "cpu" and can_widen(model)
    is_tied = rounds_tables and bool(tied_tables(model))
    if not (widens or is_tied or fused_nodes(model) or _has(model, *_QUANTISED)):
        return model, []
    copy = copy_to_rewrite(model)
    use_standard_domain(copy)
    if is_tied:
        round_tied_tables(copy)
    if widens:
        widen(copy)
    left = expand(copy, tensors_of(copy).get) if fused_nodes(copy) else []
    if not rounds_activations:
        unround(copy)
    if _has(copy, "DequantizeLinear"):
        move_roundings(copy, (scalars_of(copy) if _has(copy, "QuantizeLinear") else {}).get)
    return copy, [NearMiss(*unexpanded) for unexpanded in left]
