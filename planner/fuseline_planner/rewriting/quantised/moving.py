"""Moves QuantizeLinear-DequantizeLinear pairs to where they cost least. No result changes."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from fuseline_planner.rewriting.quantised.editing import Editor
from fuseline_planner.rewriting.quantised.patterns import (
    Pair,
    behind_views,
    constant,
    follows_convolution,
    grid_of,
    is_read_once,
    is_weight,
    maker,
    operand,
    optional,
    pair_behind,
    readers,
)
from fuseline_planner.rewriting.quantised.unrounding import is_unrounded


def move_roundings(model: ir.Model, scalar_of: Callable[[ir.Value], float | None]) -> None:
    """Changes the model in place."""
    editor, keeps_grids = Editor(model), not is_unrounded(model)
    for node in list(model.graph):
        if pair := pair_behind(node.outputs[0]):
            _drop_repeat(editor, pair)
        elif maker(node.outputs[0], "Gather") is not None:
            _look_up_first(editor, node)
        elif keeps_grids and maker(node.outputs[0], "Gemm", "MatMul") and is_weight(node.inputs[1]):
            _round_again(editor, node)
    for node in list(model.graph):
        if (pair := pair_behind(node.outputs[0])) and not _is_projected(pair):
            _round_before_views(editor, pair, scalar_of)


def _is_projected(pair: Pair) -> bool:
    """Whether a product with weights reads it, which rounds its rows at no cost."""
    products = (node for node in readers(pair.result) if node.op_type in ("Gemm", "MatMul"))
    return any(is_weight(node.inputs[1]) for node in products)


def _drop_repeat(editor: Editor, pair: Pair) -> None:
    """Of two equal roundings with only views between them, one will do."""
    source, views = behind_views(pair.x)
    earlier = pair_behind(source)
    if earlier is None or earlier.grid != pair.grid:
        return
    between = (source, *(view.outputs[0] for view in views), pair.quantise.outputs[0])
    if not _is_projected(pair):
        editor.replace(pair.result, pair.x)
    elif all(map(is_read_once, between)):
        editor.replace(earlier.result, earlier.x)


def _round_again(editor: Editor, product: ir.Node) -> None:
    """Rows that come as integers get a pair too, from which the kernel knows their grid."""
    rows = operand(product)
    last = maker(rows, "DequantizeLinear")
    if last is None or pair_behind(rows) or is_weight(rows) or follows_convolution(last):
        return
    if grid_of(last) and optional(last, 2):
        integers = editor.add(product, "QuantizeLinear", rows, *last.inputs[1:], stands_for=last)
        product.replace_input_with(0, editor.again(product, last, integers))


def _round_before_views(
    editor: Editor, pair: Pair, scalar_of: Callable[[ir.Value], float | None]
) -> None:
    """Q, K and V are then scaled and rounded in order, and attention reads them through strides."""
    x, factor = pair.x, None
    if (scaling := maker(x, "Mul", "Div")) is not None and is_read_once(x):
        x, factor = operand(scaling), scalar_of(operand(scaling, 1))
        if factor is None:
            return
    source, views = behind_views(x)
    if not any(view.op_type == "Transpose" for view in views):
        return
    last = pair.dequantise
    if scaling is not None and factor is not None:
        number = np.array(factor, np.float32)
        source = editor.add(last, scaling.op_type, source, number, stands_for=scaling)
    for node in (pair.quantise, last, *views):
        source = editor.again(last, node, source)
    editor.replace(pair.result, source)


def _look_up_first(editor: Editor, gather: ir.Node) -> None:
    """Only the rows that are picked from a table are dequantised."""
    last = maker(gather.inputs[0], "DequantizeLinear")
    table = None if last is None else constant(last.inputs[0])
    scale = None if last is None else constant(last.inputs[1])
    if last is None or table is None or scale is None or table.dtype.bitwidth != 8:
        return
    if scale.size == 1:
        rows = editor.again(gather, last, editor.again(gather, gather, operand(last)))
    elif len(table.shape) == 2 and len(scale.shape) == 1 and not gather.attributes.get_int("axis"):
        by_row = last.attributes.get_int("axis") in (0, -2)

        def picked(value: ir.Value, *, has_rows: bool) -> ir.Value:
            if has_rows:
                matrix = editor.add(gather, "Reshape", value, np.array([table.shape[0], -1]))
                value = editor.again(gather, gather, matrix)
            return editor.add(gather, "Cast", value, to=int(scale.dtype))

        rows = picked(operand(last), has_rows=True)
        for op_type, given in (("Sub", optional(last, 2)), ("Mul", last.inputs[1])):
            if given is not None:
                rows = editor.add(gather, op_type, rows, picked(given, has_rows=by_row))
    else:
        return
    editor.replace(gather.outputs[0], rows)
