"""The steps that the three attention operators share. A head is (batch, heads, tokens, size)."""

import onnx_ir as ir

from fuseline_planner.rewriting.fused.node import FusedNode, Operand, require


def head_size(width: int, heads: int) -> int:
    require(
        heads > 0 and width > 0 and width % heads == 0,
        "its input's width does not divide evenly into heads",
    )
    return width // heads


def split_heads(node: FusedNode, x: ir.Value, heads: int, size: int) -> ir.Value:
    split = node.apply("Reshape", x, [0, 0, heads, size])
    return node.apply("Transpose", split, perm=[0, 2, 1, 3])


def after(node: FusedNode, past: ir.Value | None, new: ir.Value) -> ir.Value:
    return new if past is None else node.apply("Concat", past, new, axis=2)


def scaled_scores(node: FusedNode, q: ir.Value, k: ir.Value, size: int) -> ir.Value:
    product = node.apply("MatMul", q, node.apply("Transpose", k, perm=[0, 1, 3, 2]))
    return node.apply("Mul", product, node.attribute("scale", 0.0) or size**-0.5)


def is_not_later(node: FusedNode, queries: ir.Value, keys: ir.Value, past: Operand) -> ir.Value:
    """The causal mask, over (queries, keys): query i sees the keys up to past + i."""
    ends = node.apply("Add", node.count(queries), node.apply("Add", past, 1))
    return node.apply("Less", node.count(keys), node.unsqueeze(ends, 1))


def weighted_values(
    node: FusedNode, scores: ir.Value, v: ir.Value, width: int, *, zeroes_nan: bool = False
) -> ir.Value:
    """The result, with its heads side by side again: (batch, queries, width)."""
    shares = node.apply("Softmax", scores, axis=3)
    if zeroes_nan:
        shares = node.apply("Where", node.apply("IsNaN", shares), 0.0, shares)
    mixed = node.apply("MatMul", shares, v)
    return node.apply("Reshape", node.apply("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, width])
