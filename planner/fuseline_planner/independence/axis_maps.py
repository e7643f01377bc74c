"""Which axes of an operation's operands run side by side with which axes of its results.

As in an Einsum, such axes share a label. Along an axis with no label, the operation mixes elements.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import onnx_ir as ir

from fuseline_kernels.extents import Shape, floor_div
from fuseline_planner.graph.rules import pointwise
from fuseline_planner.graph.rules.site import is_small
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.graph.values import Operation, Value
from fuseline_planner.rewriting.quantised.domains import is_microsofts_rounding

Labels = Sequence[Hashable | None]


class Labelled(NamedTuple):
    value: Value
    shape: Shape  # the value's own, or another of the same size
    labels: Labels


@dataclass(frozen=True)
class AxisMap:
    operands: Sequence[Labelled]  # without those that only state the result's shape
    results: Sequence[Labelled]


def labelled(value: Value, labels: Labels = ()) -> Labelled:
    """Labels are for the first axes; the others have none."""
    rank = len(value.shape)
    return Labelled(value, value.shape, [*labels[:rank], *[None] * (rank - len(labels))])


def _but(value: Value, axes: Collection[int]) -> Labels:
    rank = len(value.shape)
    return [None if {axis, axis - rank} & {*axes} else axis for axis in range(rank)]


def _alike(
    operands: Sequence[Value], results: Sequence[Value], labels: Labels, *rest: Value
) -> AxisMap:
    return AxisMap(
        [*(labelled(value, labels) for value in operands), *map(labelled, rest)],
        [labelled(value, labels) for value in results],
    )


def _in_rows(operands: Sequence[Value], result: Value, *rest: Value, width: Any = 1) -> AxisMap:
    """Each operand holds as many rows as the result, in any shape."""
    rows = floor_div(result.size, width)

    def by_row(value: Value) -> Labelled:
        return Labelled(value, (rows, floor_div(value.size, rows)), (0, None))

    return AxisMap([*map(by_row, operands), *map(labelled, rest)], [by_row(result)])


def _broadcast(operands: Sequence[Value], result: Value) -> AxisMap:
    def from_the_right(value: Value) -> Labelled:
        return labelled(value, range(-len(value.shape), 0))

    return AxisMap([*map(from_the_right, operands)], [from_the_right(result)])


def _reshaped(x: Value, result: Value) -> AxisMap | None:
    if x.size == result.size:
        return _in_rows([x], result) if x.size != 0 else None
    # The sizes can't be shown to be equal, but they are if it runs. Leading axes that agree stay.
    agree = takewhile(lambda pair: pair[0] == pair[1], zip(x.shape, result.shape, strict=False))
    return _alike([x], [result], range(len([*agree])))


def reduction(x: Value, result: Value, axes: Collection[int], *rest: Value) -> AxisMap:
    labels = _but(x, axes)
    kept = labels if len(result.shape) == len(labels) else [n for n in labels if n is not None]
    return AxisMap([labelled(x, labels), *map(labelled, rest)], [labelled(result, kept)])


def _matmul(operation: Operation) -> AxisMap | None:
    if operation.attributes.get("rounding") == "by_tensor":
        return None
    batch = range(len(operation.result.shape) - 2)
    labels = [(*batch, "m", None), (*batch, None, "n"), (*batch, "m", "n")]
    return AxisMap(
        [*map(labelled, operation.inputs, labels)], [labelled(operation.result, labels[2])]
    )


def _gather(operation: Operation) -> AxisMap:
    (data, indices), axis = operation.inputs, operation.attributes["axis"]
    own, picked = _but(data, [axis]), [("index", n) for n in range(len(indices.shape))]
    result = labelled(operation.result, [*own[:axis], *picked, *own[axis + 1 :]])
    return AxisMap([labelled(data, own), labelled(indices, picked)], [result])


def _attention(operation: Operation) -> AxisMap:
    given: dict[int, Value | None] = operation.attributes["operands"]
    operands = [
        labelled(value, [0] if position != 3 or len(value.shape) == 4 else [])  # 3 is the mask
        for position, value in given.items()
        if value
    ]
    return AxisMap(operands, [labelled(value, [0]) for value in operation.outputs if value.ranked])


def _rotary_embedding(operation: Operation) -> AxisMap:
    x, cos, sin, *positions = operation.inputs
    own, tables = ("b", "h", "s") if len(x.shape) == 4 else "bs", "" if positions else "bs"
    operands = [labelled(x, own), labelled(cos, tables), labelled(sin, tables)]
    return AxisMap(
        [*operands, *(labelled(ids, "bs") for ids in positions)], [labelled(operation.result, own)]
    )


def _first_axis(operation: Operation) -> AxisMap:
    return _alike(operation.inputs[:1], operation.outputs, [0], *operation.inputs[1:])


def _resize(operation: Operation) -> AxisMap | None:
    crops = operation.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    keeps_rows = operation.result.shape[0] == operation.inputs[0].shape[0]
    if crops or not keeps_rows or operation.attributes["scales"].get(0, 1) != 1:
        return None
    return _first_axis(operation)


def _along(axes: Callable[[Operation], Collection[int]], count: int | None = 1) -> "Rule":
    """For an operation that works along some axes of its first `count` operands."""

    def rule(operation: Operation) -> AxisMap:
        data = operation.inputs[:count]
        labels = _but(data[0], axes(operation))
        return _alike(data, operation.outputs, labels, *operation.inputs[len(data) :])

    return rule


def _reduced(operation: Operation) -> AxisMap:
    return reduction(operation.inputs[0], operation.result, operation.attributes["axes"])


Rule = Callable[[Operation], AxisMap | None]
_RULES: dict[str, Rule] = {
    "attention": _attention,
    "batch_norm": _first_axis,
    "concat": _along(lambda operation: [operation.attributes["axis"]], None),
    "convolution": _first_axis,
    "gather": _gather,
    "matmul": _matmul,
    "max_over": _reduced,
    "mean_over": _reduced,
    "norm": lambda op: _in_rows(op.inputs, op.result, width=op.attributes["width"]),
    # What a row reads of the cache is its own sequence's, so only Q, K and V are followed.
    "paged_attention": lambda op: _alike(op.inputs[:3], op.outputs, [0]),
    "resize": _resize,
    "rotary": lambda op: _in_rows(op.inputs, op.result, width=op.inputs[0].shape[1]),
    "rotary_embedding": _rotary_embedding,
    "softmax": _along(lambda operation: operation.attributes["axes"]),
    "sum_over": _reduced,
    "top_k": _along(lambda operation: [operation.attributes.get("axis", -1)]),
    "triangle": _along(lambda operation: [-2, -1]),
}
_RAISED = ("dequantise", "gelu", "gelu_tanh", "silu", "to_grid")

# Operators that capture leaves opaque, by how they treat their first operand.
_POINTWISE = """Acos Acosh Asin Asinh Atanh Binarizer BitwiseNot Celu Cosh Elu IsInf Mish Round
    Selu Shrink Sinh Softplus Softsign Swish Tan ThresholdedRelu"""
_LAYERS = """AveragePool ConvInteger ConvTranspose DepthToSpace DequantizeLinear GlobalAveragePool
    GlobalLpPool GlobalMaxPool GroupNormalization InstanceNormalization LRN LpPool MatMulInteger
    MaxPool QLinearConv QLinearMatMul QuantizeLinear SpaceToDepth"""
_CLASSICAL = """Imputer LinearClassifier LinearRegressor Normalizer SVMClassifier SVMRegressor
    Scaler TreeEnsembleClassifier TreeEnsembleRegressor ZipMap"""
_SAME_ORDER = {*_POINTWISE.split(), "Flatten", "Reshape", "Squeeze", "Unsqueeze"}
_ROW_BY_ROW = {*_LAYERS.split(), *_CLASSICAL.split()}
_RECURRENT = {"GRU", "LSTM", "RNN"}


def _integers(value: Value | None) -> list[int] | None:
    known = value is not None and is_small(value) and value.is_constant
    return value.array().reshape(-1).tolist() if value and known else None


def _worked_axes(node: ir.Node, inputs: Sequence[Value | None]) -> Collection[int] | None:
    """The axes that an operator works along, where it leaves the others alone."""
    x, second, _, fourth = [*inputs, None, None, None][:4]
    assert x is not None
    axis, every = node.attributes.get_int("axis"), range(len(x.shape))
    match node.op_type:
        case "ArgMax" | "ArgMin" | "Split" | "GatherElements":
            return [axis or 0]
        case "LpNormalization":
            return [-1 if axis is None else axis]
        case "LogSoftmax" | "Hardmax":  # older opsets take all axes from this one on
            return every[1 if axis is None else axis :]
        case "CumSum":
            return _integers(second)
        case "Slice":
            return _integers(fourth)
        case "Pad" if fourth is None and (pads := _integers(second)):
            return [n for n in every if any(pads[n :: len(every)])]
        case name if name.startswith("Reduce"):
            given = _integers(second) if second else node.attributes.get_ints("axes")
            return given or None
    return None


def _on_integers(node: ir.Node, inputs: Sequence[Value | None], result: Value) -> AxisMap | None:
    """ORT's own quantised operators, whose tensors each have a scale and a zero point."""
    given = [value for value in inputs if value]
    if not all(value.ranked for value in given):
        return None
    x, axis = given[0], node.attributes.get_int("axis", -1) or 0
    match node.op_type.removeprefix("QLinear"):
        case "Add" | "Mul" | "Where" | "LeakyRelu" | "Sigmoid":
            return _broadcast(given, result)
        case "AveragePool" | "GlobalAveragePool":
            return _alike([x], [result], [0], *given[1:])
        case "Softmax":  # older opsets take all axes from this one on
            return _alike([x], [result], _but(x, range(len(x.shape))[axis:]), *given[1:])
        case "Concat":
            parts = given[2::3]
            numbers = (value for value in given if value not in parts)
            return _alike(parts, [result], _but(result, [axis]), *numbers)
    return None


def _opaque(graph: SemanticGraph, operation: Operation) -> AxisMap | None:
    node, results = operation.nodes[0], [value for value in operation.outputs if value.ranked]
    inputs = [graph.values[value] if value else None for value in node.inputs]
    if node.domain == "com.microsoft" and node.op_type.startswith("QLinear") and results:
        return _on_integers(node, inputs, results[0])
    is_known = node.domain in ("", "ai.onnx.ml") or is_microsofts_rounding(node)
    if not (is_known and inputs and inputs[0] and results):
        return None
    x, *rest = filter(None, inputs)
    if node.op_type == "ArrayFeatureExtractor":
        if len(x.shape) < 2:  # a list, such as the classes' labels
            return _in_rows(rest, results[0], x)
        return _alike([x], results, _but(x, [-1]), *rest)
    if not x.ranked:
        return None
    if node.op_type in _SAME_ORDER:
        return _reshaped(x, results[0])
    if node.op_type in pointwise.RULES and node.op_type != "CastLike":
        # Before opset 7, an attribute could say along which axis the second operand lies.
        is_plain = "axis" not in node.attributes and all(value.ranked for value in rest)
        return _broadcast([x, *rest], results[0]) if is_plain else None
    if node.op_type in _ROW_BY_ROW:
        # MaxPool's second result counts its indices through the whole batch.
        kept = results[:1] if node.op_type == "MaxPool" else results
        return _alike([x], kept, [0] * (len(x.shape) > 1), *rest)
    if node.op_type == "GridSample":
        return _alike([x, *rest], results, [0])
    if node.op_type in _RECURRENT and not node.attributes.get_int("layout"):
        labels: list[Labels] = [[None, 0], [], [], [], [0], [None, 0], [None, 0], []]
        operands = [labelled(v, own) for v, own in zip(inputs, labels, strict=False) if v]
        return AxisMap(operands, [labelled(v, [None] * (len(v.shape) - 2) + [0]) for v in results])
    if (axes := _worked_axes(node, inputs)) is None:
        return None
    if node.op_type.startswith(("Reduce", "Arg")):
        return reduction(x, results[0], axes, *rest)
    if node.op_type == "GatherElements":
        every = range(len(x.shape))
        return AxisMap(
            [labelled(x, _but(x, axes)), labelled(rest[0], every)], [labelled(results[0], every)]
        )
    return _alike([x], results, _but(x, axes), *rest)


def is_pointwise(operation: Operation) -> bool:
    """Whether each element of its result is computed from that element of each operand."""
    if operation.kind in _RULES or operation.kind == "opaque":
        return False
    return operation.kind in _RAISED or operation.nodes[0].op_type in pointwise.RULES


def axis_map(graph: SemanticGraph, operation: Operation) -> AxisMap | None:
    """None where that is not known."""
    if rule := _RULES.get(operation.kind):
        return rule(operation)
    if operation.kind == "opaque":
        return _opaque(graph, operation)
    if not is_pointwise(operation):
        return None
    if all(operand.size == operation.result.size for operand in operation.inputs):
        return _in_rows(operation.inputs, operation.result)
    # Some extents are only assumed to be equal, as an image's are after it was halved and doubled.
    return _broadcast(operation.inputs, operation.result)
