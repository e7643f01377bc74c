"""Rotary embedding, as an operator of its own and inside GroupQueryAttention."""

from dataclasses import dataclass

import onnx_ir as ir

from fuseline_planner.rewriting.fused.node import FusedNode, FusedOperator, Results, require


@dataclass(frozen=True)
class Rotation:
    node: FusedNode
    cos: ir.Value  # four axes: those of the heads that it turns, with the pairs last
    sin: ir.Value
    pairs: int
    interleaved: bool

    @classmethod
    def at(
        cls, node: FusedNode, positions: ir.Value, head_axis: int, interleaved: bool
    ) -> "Rotation":
        """`positions` is (batch or 1, tokens)."""
        are_tables = node.rank("cos_cache") == node.rank("sin_cache") == 2
        require(are_tables, "its cos_cache and sin_cache are not both matrices")
        cos, sin = (
            node.unsqueeze(node.apply("Gather", node[table], positions), head_axis)
            for table in ("cos_cache", "sin_cache")
        )
        return cls(node, cos, sin, node.width("cos_cache"), interleaved)

    def turn(self, heads: ir.Value, head_size: int) -> ir.Value:
        """Of each head, the first `pairs` pairs are turned and the rest is passed on."""
        node, apply, turned = self.node, self.node.apply, 2 * self.pairs
        require(turned <= head_size, "its cos_cache is wider than half a head")
        if self.interleaved:
            a, b = (apply("Slice", heads, [first], [turned], [3], [2]) for first in (0, 1))
        else:
            a, b = (node.cut(heads, 3, first, self.pairs) for first in (0, self.pairs))
        members = (
            apply("Sub", apply("Mul", a, self.cos), apply("Mul", b, self.sin)),
            apply("Add", apply("Mul", b, self.cos), apply("Mul", a, self.sin)),
        )
        if self.interleaved:
            paired = apply("Concat", *(node.unsqueeze(member, 4) for member in members), axis=4)
            result = apply("Reshape", paired, [0, 0, 0, turned])
        else:
            result = apply("Concat", *members, axis=3)
        if turned == head_size:
            return result
        return apply("Concat", result, node.cut(heads, 3, turned, head_size - turned), axis=3)


def rotary_embedding(node: FusedNode) -> Results:
    x, by_head = node["input"], node.rank("input") == 4
    width, turned = node.width("input"), 2 * node.width("cos_cache")
    require(node.attribute("scale", 1.0) == 1, "no kernel supports a scale other than 1")
    given, heads = node.attribute("rotary_embedding_dim"), node.attribute("num_heads")
    require(given in (0, turned), "its cos_cache is not half as wide as its rotary_embedding_dim")
    head_size = width if by_head else width // heads if heads else turned
    require(given or head_size == turned, "its cos_cache is not half as wide as a head")
    require(
        head_size and width % head_size == 0, "its input's width does not divide evenly into heads"
    )

    positions = node["position_ids"]
    if node.rank("position_ids") < 2:  # the position of the first token
        steps = node.count(node.extent(x, 2 if by_head else 1))
        positions = node.unsqueeze(node.apply("Add", steps, positions), 0)
    rotation = Rotation.at(node, positions, 1 if by_head else 2, node.attribute("interleaved"))
    if by_head:
        return {0: rotation.turn(x, head_size)}
    split = node.apply("Reshape", x, [0, 0, width // head_size, head_size])
    return {0: node.apply("Reshape", rotation.turn(split, head_size), [0, 0, width])}


OPERATORS = {
    "RotaryEmbedding": FusedOperator(
        "attention", "input position_ids cos_cache sin_cache", rotary_embedding
    )
}
