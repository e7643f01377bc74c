"""The types and shapes that some com.microsoft operators give, which shape inference lacks.

Most are expanded, but the fused nodes behind them need these shapes to be expanded too.
"""

import numpy as np

from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.rules.site import Site
from fuseline_planner.graph.values import Value


def results(site: Site) -> list[Value] | None:
    if site.node.domain != "com.microsoft" or not all(value.ranked for value in site.operands):
        return None
    match site.node.op_type, site.inputs:
        case "DynamicQuantizeMatMul" | "MatMulIntegerToFloat", [
            Value(shape=(*rows, _)),
            Value(shape=(_, width)),
            Value() as scale,
            *_,
        ]:
            return [Value(None, scale.dtype, Layout.dense((*rows, width)))]
        case "GatherBlockQuantized", [
            Value(shape=(_, int(width))) as table,
            Value() as indices,
            Value() as scale,
            *_,
        ] if site.attribute("gather_axis", 0) in (0, -2) and site.attribute("bits", 4) in (2, 4, 8):
            in_one = 8 // site.attribute("bits", 4) if table.dtype == np.uint8 else 1
            return [Value(None, scale.dtype, Layout.dense((*indices.shape, width * in_one)))]
        case "QuantizeLinear", [Value() as x, _, Value() as zero_point]:
            return [Value(None, zero_point.dtype, Layout.dense(x.shape))]
        case "DequantizeLinear", [Value() as x, Value() as scale, *_]:
            return [Value(None, scale.dtype, Layout.dense(x.shape))]
        # Shape inference gives these three the shape of their operand.
        case "QLinearGlobalAveragePool" | "QLinearAveragePool" | "QLinearReduceMean", [
            Value() as x,
            *_,
        ]:
            return [_pooled(site, x)]
    return None


def _pooled(site: Site, x: Value) -> Value:
    node = site.node
    if node.op_type == "QLinearReduceMean" or site.attribute("channels_last"):
        return Value(None, x.dtype, Layout(()), ranked=False)
    is_global = node.op_type == "QLinearGlobalAveragePool"
    axes = range(2, len(x.shape))
    image = (1 if is_global else site.symbols.fresh(node.outputs[0], axis) for axis in axes)
    return Value(None, x.dtype, Layout.dense((*x.shape[:2], *image)))
