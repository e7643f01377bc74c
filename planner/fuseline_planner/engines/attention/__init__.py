"""softmax(scale Q Kt + mask) V, spelled out or as ONNX's Attention, with the rotation before it."""

from fuseline_planner.engines.attention import spelled, standard
from fuseline_planner.engines.attention.block import Block, lowered
from fuseline_planner.graph.values import Operation
from fuseline_planner.partition.claims import Claims, Engine, Match


def read(claims: Claims, anchor: Operation) -> Block | None:
    return spelled.read(claims, anchor) if anchor.kind == "matmul" else standard.read(anchor)


def match(claims: Claims, anchor: Operation) -> Match | None:
    block = read(claims, anchor)
    return block and lowered(claims, block)


ENGINE = Engine(frozenset({"matmul", "attention"}), match)
