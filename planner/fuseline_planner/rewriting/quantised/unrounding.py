"""Removes a file's quantisation of activations, so that kernels can scale each row alone."""

import onnx_ir as ir

from fuseline_planner.rewriting.origins import expansion_of
from fuseline_planner.rewriting.quantised.editing import Editor
from fuseline_planner.rewriting.quantised.patterns import (
    AXIS_SINCE,
    DynamicProduct,
    constant,
    dynamic_product_behind,
    pair_around_views,
)

_UNROUNDED, _PARTS = "fuseline.unrounded", "fuseline.parts"


def unround(model: ir.Model) -> None:
    """Changes the model in place, and with it the meaning. The weights stay as they are."""
    editor = Editor(model)
    for node in list(model.graph):
        if rounding := pair_around_views(node.outputs[0]):
            pair, views = rounding
            x = pair.x
            for view in views:
                x = editor.again(node, view, x)
            editor.replace(pair.result, x)
        elif found := dynamic_product_behind(node.outputs[0]):
            weight = _dequantised(editor, found, model.opset_imports[""])
            product = editor.add(node, "MatMul", found.x, weight, stands_for=found.nodes[0])
            editor.replace(node.outputs[0], product)
        else:
            continue
        if expansion := expansion_of(node):
            expansion.changed = True
    model.meta[_UNROUNDED] = True


def is_unrounded(model: ir.Model) -> bool:
    return _UNROUNDED in model.meta


def _dequantised(editor: Editor, product: DynamicProduct, opset: int) -> ir.Value:
    last, weight, scale = product.nodes[-1], product.weight, product.scale
    zero_point, stored = product.zero_point, constant(scale)
    if stored is not None and stored.size == 1 and _size(zero_point) in (None, 1):
        return editor.add(last, "DequantizeLinear", weight, scale, zero_point)
    if opset >= AXIS_SINCE and stored is not None and _size(zero_point) in (None, stored.size):
        return editor.add(last, "DequantizeLinear", weight, scale, zero_point, axis=-1)
    floats = editor.add(last, "Cast", weight, to=int(ir.DataType.FLOAT))
    if zero_point is not None:
        zeros = editor.add(last, "Cast", zero_point, to=int(ir.DataType.FLOAT))
        floats = editor.add(last, "Sub", floats, zeros)
    result = editor.add(last, "Mul", floats, scale)
    result.meta[_PARTS] = weight, scale, zero_point
    return result


def dequantised_parts(value: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value | None] | None:
    """The integers, scales and zero points of a weight that no DequantizeLinear could spell."""
    return value.meta.get(_PARTS)


def _size(value: ir.Value | None) -> int | None:
    tensor = constant(value)
    return None if tensor is None else tensor.size
