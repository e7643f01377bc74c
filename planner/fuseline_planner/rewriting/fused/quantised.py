"""Quantised products and sums that are one node, and lookups in tables that are stored by block."""

from functools import partial

import numpy as np
import onnx_ir as ir

from fuseline_planner.rewriting.fused.node import FusedNode, FusedOperator, Results, require
from fuseline_planner.rewriting.quantised.patterns import AXIS_SINCE

_FLOAT = int(ir.DataType.FLOAT)


def integer_product(
    node: FusedNode, a: ir.Value, scale: ir.Value, zero_point: ir.Value | None
) -> ir.Value:
    """With the node's weight and bias, as ONNX Runtime's quantiser spells it."""
    sums = node.apply("MatMulInteger", a, node["B"], zero_point, node.optional("b_zero_point"))
    scales = node.apply("Mul", scale, node["b_scale"])
    product = node.apply("Mul", node.apply("Cast", sums, to=_FLOAT), scales)
    require(node.tensor("b_scale").dtype == np.float32, "its scales are not fp32")
    return node.plus(product, node.optional("bias"))


def dynamic_quantize_matmul(node: FusedNode) -> Results:
    a, scale, zero_point = node.apply_many("DynamicQuantizeLinear", 3, node["A"])
    return {0: integer_product(node, a, scale, zero_point)}


def matmul_integer_to_float(node: FusedNode) -> Results:
    return {0: integer_product(node, node["A"], node["a_scale"], node.optional("a_zero_point"))}


def _dequantised(node: FusedNode, name: str, axis: int | None = None) -> ir.Value:
    """It has one scale, unless there is an axis along which it may have many."""
    scale = f"{name}_scale"
    operands = node[name], node[scale], node.optional(f"{name}_zero_point")
    require(node.tensor(scale).dtype == np.float32, "its scales are not fp32")
    if node.tensor(scale).shape in ((), (1,)):
        return node.apply("DequantizeLinear", *operands)
    require(
        axis is not None and node.rank(scale) == 1, f"no kernel supports the shape of its {scale}"
    )
    node.require_opset(AXIS_SINCE)
    return node.apply("DequantizeLinear", *operands, axis=axis)


def _quantised(node: FusedNode, y: ir.Value) -> Results:
    require(node.tensor("y_scale").shape in ((), (1,)), "its result has more than one scale")
    return {0: node.apply("QuantizeLinear", y, node["y_scale"], node["y_zero_point"])}


def qlinear_matmul(node: FusedNode) -> Results:
    a, b = _dequantised(node, "a"), _dequantised(node, "b", -1)
    return _quantised(node, node.apply("MatMul", a, b))


def qgemm(node: FusedNode) -> Results:
    turned = {name: node.attribute(name) for name in ("transA", "transB")}
    alpha = node.attribute("alpha", 1.0)
    operands = [_dequantised(node, "a"), _dequantised(node, "b", 0 if turned["transB"] else 1)]
    if node.has("c"):
        scales = node.apply("Mul", node["a_scale"], node["b_scale"])
        operands.append(node.apply("Mul", node.apply("Cast", node["c"], to=_FLOAT), scales))
    y = node.apply("Gemm", *operands, alpha=alpha, beta=alpha, **turned)
    return _quantised(node, y) if node.has("y_scale") else {0: y}


def _qlinear(op_type: str, names: str, node: FusedNode) -> Results:
    return _quantised(node, node.apply(op_type, *(_dequantised(node, name) for name in names)))


def _picked(node: FusedNode, name: str, bits: int, count: int) -> ir.Value:
    """The first `count` numbers of the rows that the indices pick, as floats."""
    table, rows = node[name], node.tensor(name).shape[0]
    if node.tensor(name).dtype != np.uint8:  # Gather takes no 4-bit type
        require(table.const_value is not None, f"its {name} are not constant")
        assert table.const_value is not None
        lowest = -8 if table.const_value.dtype == ir.DataType.INT4 else 0
        numbers = (table.const_value.numpy().astype(np.int8) - lowest).astype(np.uint8)
        numbers = np.pad(numbers, ((0, 0), (0, count % 2)))
        packed = node.apply("Gather", numbers[:, ::2] | numbers[:, 1::2] << 4, node["indices"])
    else:
        require(
            node.tensor(name).shape == (rows, -(-count * bits // 8)),
            f"the shape of its {name} does not match its other inputs",
        )
        packed = node.apply("Gather", table, node["indices"])
    picked = node.apply("Cast", packed, to=_FLOAT)
    if bits == 8:
        return picked
    shifts = np.array([1, 1 / 16], np.float32)  # the low half of a byte comes first
    sixteen, indices = np.array(16, np.float32), node.rank("indices")
    shifted = node.apply("Floor", node.apply("Mul", node.unsqueeze(picked, indices + 1), shifts))
    above = node.apply("Mul", node.apply("Floor", node.apply("Div", shifted, sixteen)), sixteen)
    halves = node.apply("Sub", shifted, above)
    joined = node.apply("Reshape", halves, [*[0] * indices, count + count % 2])
    return node.cut(joined, indices, 0, count) if count % 2 else joined


def gather_block_quantized(node: FusedNode) -> Results:
    data, bits, block = node.tensor("data"), node.attribute("bits", 4), node.attribute("block_size")
    axes = node.attribute("gather_axis") % 2, node.attribute("quantize_axis", 1) % 2
    require(
        len(data.shape) == 2 and axes == (0, 1),
        "a kernel needs a 2-D table with gather_axis 0 and quantize_axis 1",
    )
    require(bits in (4, 8), f"no kernel supports weights of {bits} bits")
    block, kept = block or 128, [0] * node.rank("indices")
    width = node.width("data") * (8 // bits if data.dtype == np.uint8 else 1)
    blocks = node.width("scales")
    require(
        width == blocks * block or blocks == 1, "its rows are not a multiple of block_size long"
    )
    rows = node.apply(
        "Reshape", _picked(node, "data", bits, width), [*kept, blocks, width // blocks]
    )
    if node.has("zero_points"):
        zeros = node.unsqueeze(_picked(node, "zero_points", bits, blocks), len(kept) + 1)
        rows = node.apply("Sub", rows, zeros)
    elif data.dtype.name != "uint4":
        rows = node.apply("Sub", rows, np.array(2 ** (bits - 1), np.float32))
    scales = node.unsqueeze(node.apply("Gather", node["scales"], node["indices"]), len(kept) + 1)
    kind = int(ir.DataType.from_numpy(node.tensor("scales").dtype))
    rows = node.apply("Mul", node.apply("Cast", rows, to=kind), scales)
    return {0: node.apply("Reshape", rows, [*kept, width])}


_A, _B, _Y = "a a_scale a_zero_point", "b b_scale b_zero_point", "y_scale y_zero_point"
OPERATORS = {
    "DynamicQuantizeMatMul": FusedOperator(
        "linear_epilogue", "A B b_scale b_zero_point bias", dynamic_quantize_matmul
    ),
    "GatherBlockQuantized": FusedOperator(
        "elementwise", "data indices scales zero_points", gather_block_quantized
    ),
    "MatMulIntegerToFloat": FusedOperator(
        "linear_epilogue",
        "A B a_scale b_scale a_zero_point b_zero_point bias",
        matmul_integer_to_float,
    ),
    "QGemm": FusedOperator("linear_epilogue", f"{_A} {_B} c {_Y}", qgemm),
    "QLinearAdd": FusedOperator("elementwise", f"{_A} {_B} {_Y}", partial(_qlinear, "Add", "ab")),
    "QLinearMatMul": FusedOperator("linear_epilogue", f"{_A} {_B} {_Y}", qlinear_matmul, domain=""),
    "QLinearMul": FusedOperator("elementwise", f"{_A} {_B} {_Y}", partial(_qlinear, "Mul", "ab")),
    "QLinearSigmoid": FusedOperator("elementwise", f"{_A} {_Y}", partial(_qlinear, "Sigmoid", "a")),
}
