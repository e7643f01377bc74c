"""Sums, means and maxima over tokens or pixels. Only CUDA has kernels for them.

x -> ReduceSum | ReduceMean | ReduceMax | ReduceL2      along neighbouring axes
integers -> CumSum                                      along the last axis
image -> MaxPool | AveragePool | their global forms     in two dimensions
"""

from typing import Any

from fuseline_kernels.extents import product
from fuseline_kernels.problems.pooling import Pooling, Reduction, Scan, Summary
from fuseline_kernels.problems.problem import Problem
from fuseline_planner.graph.values import FLOATS, Operation
from fuseline_planner.partition.claims import Claims, Engine, Match
from fuseline_planner.partition.operands import Operands

_REDUCTIONS: dict[str, Summary] = {"sum_over": "sum", "mean_over": "mean", "max_over": "max"}
_GLOBAL: dict[str, Summary] = {"GlobalAveragePool": "mean", "GlobalMaxPool": "max"}
_WINDOWED: dict[str, Summary] = {"AveragePool": "mean", "MaxPool": "max"}
_FLOATS = {dtype for dtype in FLOATS if dtype.itemsize <= 4}


def _reduced(operation: Operation, op_type: str) -> tuple[Summary, list[int]] | None:
    """The function, and the axes that it is over."""
    x, *given = operation.inputs
    if operation.kind in _REDUCTIONS:
        return _REDUCTIONS[operation.kind], operation.attributes["axes"]
    if op_type in _GLOBAL:
        return _GLOBAL[op_type], list(range(2, len(x.shape)))
    if op_type != "ReduceL2" or not all(axes.is_constant for axes in given):
        return None
    axes = given[0].array().flat if given else operation.nodes[-1].attributes.get_ints("axes")
    return "l2", sorted({int(axis) % len(x.shape) for axis in axes or ()})


def _windows(operation: Operation, op_type: str) -> dict[str, Any] | None:
    """The fields of a `Pooling`, for a node whose windows it can describe."""
    if op_type not in _WINDOWED or len(operation.inputs[0].shape) != 4:
        return None
    given = {name: found.value for name, found in operation.nodes[-1].attributes.items()}
    counts_padding, padding = bool(given.get("count_include_pad")), given.get("auto_pad", "NOTSET")
    # A last window that was added by rounding up counts only some of its padding.
    if padding.startswith("SAME") or (counts_padding and given.get("ceil_mode")):
        return None
    return {
        "function": _WINDOWED[op_type],
        "window": tuple(given["kernel_shape"]),
        "strides": tuple(given.get("strides") or (1, 1)),
        "dilations": tuple(given.get("dilations") or (1, 1)),
        "pads": tuple((padding == "NOTSET" and given.get("pads")) or (0, 0))[:2],
        "counts_padding": counts_padding,
    }


def _scan(claims: Claims, cumsum: Operation) -> Match | None:
    (x, axis), node = cumsum.inputs, cumsum.nodes[-1]
    is_plain = not (node.attributes.get_int("exclusive") or node.attributes.get_int("reverse"))
    if not (is_plain and x.dtype.kind == "i" and axis.scalar in (-1, len(x.shape) - 1)):
        return None
    operands = Operands(claims, cumsum)
    operands.read_dense(x, x.shape)
    operands.write_dense(cumsum.result)
    problem = Scan(inputs=operands.inputs, outputs=operands.outputs)
    return Match([cumsum], [cumsum.result], [operands.call(problem)])


def match(claims: Claims, operation: Operation) -> Match | None:
    node, ends = operation.nodes[-1], (*operation.inputs, *operation.outputs)
    if claims.target == "cpu" or node.domain or len(node.outputs) > 1 or not operation.inputs:
        return None
    x, result = operation.inputs[0], operation.result
    if not (result.from_data and x.shape and all(end.ranked and end.size != 0 for end in ends)):
        return None
    if node.op_type == "CumSum":
        return _scan(claims, operation)
    function, axes = _reduced(operation, node.op_type) or ("max", [])
    windows, is_float = _windows(operation, node.op_type), x.dtype in _FLOATS
    in_a_run = bool(axes) and axes[-1] - axes[0] + 1 == len(axes)
    is_count = function == "sum" and x.dtype.name in ("int32", "int64")
    if not ((windows or in_a_run) and (is_float or is_count)) or claims.sizes_itself(operation):
        return None

    # What one of our kernels has written is likely to have its channels last.
    over_pixels = is_float and len(x.shape) == 4 and axes == [2, 3] and x.source in claims.written
    over_pixels &= function != "sum"  # which a half type might not hold
    operands = Operands(claims, operation)
    operands.read_dense(x, x.shape if windows or over_pixels else None)
    operands.write_dense(result, keeps_shape=windows is not None)
    inputs, outputs = operands.inputs, operands.outputs
    problem: Problem
    if windows or over_pixels:
        problem = Pooling(inputs=inputs, outputs=outputs, **windows or {"function": function})
    else:
        first, end = axes[0], axes[-1] + 1
        outer, length, inner = map(product, (x.shape[:first], x.shape[first:end], x.shape[end:]))
        problem = Reduction(
            inputs=inputs,
            outputs=outputs,
            function=function,
            outer=outer,
            length=length,
            inner=inner,
        )
    return Match([operation], [result], [operands.call(problem)])


ENGINE = Engine(frozenset({*_REDUCTIONS, "opaque"}), match)
