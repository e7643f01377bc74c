"""FusedMatMul, and the activations that follow a product."""

import math

import onnx_ir as ir

from fuseline_planner.rewriting.fused.node import FusedNode, FusedOperator, Results


def _matrix(node: FusedNode, name: str) -> ir.Value:
    order = list(range(node.rank(name)))
    if node.attribute(f"transBatch{name}") and len(order) > 2:
        order = [*order[1:-1], order[0], order[-1]]
    if node.attribute(f"trans{name}"):
        order[-2:] = order[-2:][::-1]
    return node[name] if order == sorted(order) else node.apply("Transpose", node[name], perm=order)


def fused_matmul(node: FusedNode) -> Results:
    product = node.apply("MatMul", _matrix(node, "A"), _matrix(node, "B"))
    alpha = node.attribute("alpha", 1.0)
    return {0: product if alpha == 1 else node.apply("Mul", product, alpha)}


def _halved_gate(node: FusedNode, x: ir.Value, gate: ir.Value) -> Results:
    """x * (1 + gate) / 2, which both forms of GELU end in."""
    return {0: node.apply("Mul", node.apply("Mul", x, 0.5), node.apply("Add", gate, 1.0))}


def gelu(node: FusedNode) -> Results:
    x = node.plus(node["input"], node.optional("bias"))
    return _halved_gate(node, x, node.apply("Erf", node.apply("Div", x, math.sqrt(2))))


def fast_gelu(node: FusedNode) -> Results:
    x = node.plus(node["input"], node.optional("bias"))
    cubic = node.apply("Add", x, node.apply("Mul", node.apply("Pow", x, 3.0), 0.044715))
    return _halved_gate(node, x, node.apply("Tanh", node.apply("Mul", cubic, (2 / math.pi) ** 0.5)))


def quick_gelu(node: FusedNode) -> Results:
    x, alpha = node["input"], node.attribute("alpha", 1.702)
    gate = node.apply("Sigmoid", x if alpha == 1 else node.apply("Mul", x, alpha))
    return {0: node.apply("Mul", x, gate)}


OPERATORS = {
    "BiasGelu": FusedOperator("linear_epilogue", "input bias", gelu),
    "FastGelu": FusedOperator("linear_epilogue", "input bias", fast_gelu),
    "FusedMatMul": FusedOperator("linear_epilogue", "A B", fused_matmul),
    "Gelu": FusedOperator("linear_epilogue", "input", gelu),
    "QuickGelu": FusedOperator("linear_epilogue", "input", quick_gelu),
}
