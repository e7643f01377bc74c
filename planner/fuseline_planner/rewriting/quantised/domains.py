"""Reads com.microsoft's QuantizeLinear and DequantizeLinear as the standard operators.

They mean the same, and take more types. Before opset 21, `quantize_static` writes them throughout
a file if any tensor has 4 or 16 bits.
"""

import onnx_ir as ir

from fuseline_planner.rewriting.quantised.patterns import AXIS_SINCE, constant, optional


def use_standard_domain(model: ir.Model) -> None:
    """Changes the model in place. A node stays as it is if its opset lacks its types."""
    for node in model.graph:
        if is_microsofts_rounding(node) and _is_standard(node, model):
            node.domain = ""


def is_microsofts_rounding(node: ir.Node) -> bool:
    return node.domain == "com.microsoft" and node.op_type in ("QuantizeLinear", "DequantizeLinear")


def _is_standard(node: ir.Node, model: ir.Model) -> bool:
    scale, zero_point = constant(node.inputs[1]), constant(optional(node, 2))
    if scale is None or zero_point is None or model.opset_imports.get("", 0) < AXIS_SINCE:
        return False
    kinds = ir.DataType
    return scale.dtype == kinds.FLOAT and zero_point.dtype in (kinds.INT8, kinds.UINT8, kinds.INT32)
