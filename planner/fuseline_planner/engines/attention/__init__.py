"""softmax(scale Q Kt + mask) V, spelled out or as ONNX's Attention, with the rotation before it."""

from contextlib import suppress

from fuseline_planner.engines.attention import paged, spelled, standard
from fuseline_planner.engines.attention.block import Block, lowered
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.graph.values import Operation
from fuseline_planner.partition.claims import Claims, Declined, Engine, Match

_ANCHORS = frozenset({"matmul", "attention"})


def read(claims: Claims, anchor: Operation) -> Block | None:
    return spelled.read(claims, anchor) if anchor.kind == "matmul" else standard.read(anchor)


def match(claims: Claims, anchor: Operation) -> Match | None:
    if anchor.kind == paged.KIND:
        return paged.match(claims, anchor)
    block = read(claims, anchor)
    return block and lowered(claims, block)


def attention_blocks(graph: SemanticGraph) -> dict[Operation, Block]:
    """By the operations that make their results."""
    claims, blocks = Claims(graph), {}
    for operation in graph.operations:
        with suppress(Declined):
            if operation.kind in _ANCHORS and (block := read(claims, operation)):
                blocks[operation] = block
    return blocks


ENGINE = Engine(_ANCHORS | {paged.KIND}, match)
