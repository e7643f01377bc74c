"""Groups of nodes with which a quantised file spells one rounding, or one product."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fuseline_kernels.problems.quantisation import Grid
from fuseline_kernels.tensors import Array

AXIS_SINCE = 13  # the opset from which DequantizeLinear takes a scale for each column
INT8_ACCURACY_LEVEL = 4  # the accuracy_level at which MatMulNBits may quantise its input
VIEWS = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
# ORT runs these on integers if it finds them between a DequantizeLinear and a QuantizeLinear.
_LEFT_TO_ORT = ("AveragePool", "Conv", "ConvTranspose", "GlobalAveragePool", "MaxPool")
# It also runs these on integers between two convolutions, in its own layout of an image.
_ON_IMAGES = """Add Clip Concat DequantizeLinear Div HardSigmoid HardSwish Identity LeakyRelu Mul
    PRelu Pad QuantizeLinear Relu Resize Sigmoid Slice Split Sub"""
_FARTHEST = 16  # nodes from a convolution; a rounded activation of two steps is eight


@dataclass(frozen=True)
class Pair:
    """A QuantizeLinear of an activation, and a DequantizeLinear that undoes it."""

    quantise: ir.Node
    dequantise: ir.Node
    grid: Grid

    @property
    def x(self) -> ir.Value:
        return operand(self.quantise)

    @property
    def result(self) -> ir.Value:
        return self.dequantise.outputs[0]


@dataclass(frozen=True)
class DynamicProduct:
    """Cast(MatMulInteger(q, weight)) * (the scale of q * `scale`), where q is `x` quantised."""

    nodes: tuple[ir.Node, ...]  # from the MatMulInteger on
    x: ir.Value
    weight: ir.Value
    scale: ir.Value
    zero_point: ir.Value | None


def operand(node: ir.Node, place: int = 0) -> ir.Value:
    value = node.inputs[place]
    assert value is not None
    return value


def optional(node: ir.Node, place: int) -> ir.Value | None:
    return node.inputs[place] if place < len(node.inputs) else None


def maker(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The standard operator, of one of these types, that gives the value."""
    node = None if value is None else value.producer()
    return node if node is not None and not node.domain and node.op_type in op_types else None


def behind_views(value: ir.Value) -> tuple[ir.Value, list[ir.Node]]:
    views: list[ir.Node] = []
    while (node := maker(value, *VIEWS)) is not None:
        views.insert(0, node)
        value = operand(node)
    return value, views


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read its elements."""
    return [node for node in value.consumers() if node.op_type != "Shape"]


def is_read_once(value: ir.Value) -> bool:
    return len(readers(value)) == 1 and not value.is_graph_output()


def constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    if value is None or value.is_graph_input():
        return None
    return ir.convenience.get_const_tensor(value)


def is_weight(value: ir.Value | None) -> bool:
    steps = (*VIEWS, "Cast", "DequantizeLinear", "QuantizeLinear")  # or com.microsoft's last two
    while value is not None and (node := value.producer()) is not None and node.op_type in steps:
        value = node.inputs[0]
    return constant(value) is not None


def _number(value: ir.Value | None) -> Array | None:
    tensor = constant(value)
    return tensor.numpy().reshape(()) if tensor is not None and tensor.size == 1 else None


def grid_of(node: ir.Node) -> Grid | None:
    """Of a QuantizeLinear or a DequantizeLinear with one scale and 8 bits."""
    scale, zero_point = _number(node.inputs[1]), _number(optional(node, 2))
    if optional(node, 2) is None:
        zero_point = np.zeros((), np.uint8)
    changes_type = any(node.attributes.get_int(name) for name in ("output_dtype", "precision"))
    if scale is None or zero_point is None or changes_type:
        return None
    if scale.dtype != np.float32 or zero_point.dtype not in (np.int8, np.uint8):
        return None
    limits, zero = np.iinfo(zero_point.dtype), int(zero_point)
    return Grid(float(scale), limits.min - zero, limits.max - zero) if 0 < scale < np.inf else None


def follows_convolution(node: ir.Node) -> bool:
    """Whether it works on the image that a convolution or a pooling gave."""
    nodes = {node}
    for _ in range(_FARTHEST):
        earlier = {last for each in nodes for last in each.predecessors()}
        kinds = {last: last.op_type.removeprefix("QLinear") for last in earlier}
        if any(kind in _LEFT_TO_ORT for kind in kinds.values()):
            return True
        nodes = {last for last, kind in kinds.items() if kind in _ON_IMAGES.split()}
    return False


def pair_behind(value: ir.Value | None) -> Pair | None:
    """The pair that gives the value, if it has one scale and 8 bits, and ORT does not need it."""
    last = maker(value, "DequantizeLinear")
    return None if last is None else _pair(operand(last), last)


def pair_around_views(value: ir.Value) -> tuple[Pair, list[ir.Node]] | None:
    """As `pair_behind`, with any views of the integers, as a file in operator form has them."""
    if (last := maker(value, "DequantizeLinear")) is None:
        return None
    integers, views = behind_views(operand(last))
    pair = _pair(integers, last)
    return None if pair is None else (pair, views)


def _pair(integers: ir.Value, last: ir.Node) -> Pair | None:
    first = maker(integers, "QuantizeLinear")
    if first is None or is_weight(first.inputs[0]):
        return None
    grid = grid_of(first)
    if grid is None or grid != grid_of(last) or follows_convolution(first):
        return None
    if any(node.op_type in _LEFT_TO_ORT for node in readers(last.outputs[0])):
        return None
    return Pair(first, last, grid)


def dynamic_product_behind(value: ir.Value) -> DynamicProduct | None:
    if (last := maker(value, "Mul")) is None:
        return None
    for sums, scales in (last.inputs, last.inputs[::-1]):
        cast, both = maker(sums, "Cast"), maker(scales, "Mul")
        if cast is None or both is None or cast.attributes.get_int("to") != ir.DataType.FLOAT:
            continue
        product = maker(cast.inputs[0], "MatMulInteger")
        rounding = None if product is None else maker(product.inputs[0], "DynamicQuantizeLinear")
        if product is None or rounding is None:
            continue
        integers, step, zero_point = rounding.outputs
        scale = next((b for a, b in (both.inputs, both.inputs[::-1]) if a is step), None)
        fits = product.inputs[0] is integers and optional(product, 2) is zero_point
        alone = is_read_once(product.outputs[0]) and is_read_once(cast.outputs[0])
        if scale and fits and alone and is_weight(product.inputs[1]) and _is_by_column(scale):
            weight, nodes = operand(product, 1), (product, cast, last)
            return DynamicProduct(nodes, operand(rounding), weight, scale, optional(product, 3))
    return None


def _is_by_column(scale: ir.Value) -> bool:
    while (cast := maker(scale, "Cast")) is not None:
        scale = operand(cast)
    tensor = constant(scale)
    return tensor is not None and len(tensor.shape) <= 1
