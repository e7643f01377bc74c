"""Tells the constants of quantised weights from those that decide how a model is planned."""

import onnx_ir as ir

from fuseline_planner.rewriting.quantised.patterns import VIEWS, constant, maker

# The inputs that hold a weight's integers, scales and zero points.
_PLACES = {
    "ConvInteger": (1, 3),
    "DynamicQuantizeMatMul": (1, 2, 3),
    "GatherBlockQuantized": (0, 2, 3),
    "MatMulInteger": (1, 3),
    "MatMulIntegerToFloat": (1, 3, 5),
    "MatMulNBits": (1, 2, 3),
    "QAttention": (1, 4, 7),
    "QGemm": (3, 4, 5),
    "QLinearConv": (3, 4, 5, 8),
    "QLinearMatMul": (3, 4, 5),
}
_MOVES = (*VIEWS, "Gather")
_MOST_MOVES = 4


def is_part_of_weight(value: ir.Value, moves: int = 0) -> bool:
    """Whether all that read a constant take it as a weight's integers, scales or zero points.

    An activation's scale and zero point are not, for they are compiled into the kernels.
    """
    return bool(value.uses()) and all(_takes(node, place, moves) for node, place in value.uses())


def _takes(node: ir.Node, place: int, moves: int) -> bool:
    if node.op_type in _MOVES:
        return place == 0 and moves < _MOST_MOVES and is_part_of_weight(node.outputs[0], moves + 1)
    if node.op_type == "Mul":  # by the scale of the rows
        return maker(node.inputs[1 - place], "DynamicQuantizeLinear") is not None
    if node.op_type == "DequantizeLinear":
        return _is_stored(node.inputs[0])
    weight, *_ = places = _PLACES.get(node.op_type, (-1,))
    return place in places and _is_stored(node.inputs[weight])


def _is_stored(value: ir.Value | None) -> bool:
    while (node := maker(value, *_MOVES)) is not None:
        value = node.inputs[0]
    tensor = constant(value)
    return tensor is not None and tensor.size > 1
