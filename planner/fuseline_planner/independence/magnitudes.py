"""Upper bounds on attention's scores that hold for every request, worked out from the weights.

A mask that adds -10000 hides a key only from scores that are far smaller than that. They are, where
Q and K are projections of a norm's result, whose length is fixed. An unknown bound is inf.
"""

import math

import numpy as np

from fuseline_kernels.extents import exact_div
from fuseline_kernels.tensors import Array
from fuseline_planner.engines.attention.block import Block
from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.values import FLOATS, Operation, Value, along, scaled

_DEEPEST = 8  # operations between a norm and the attention
_GROWTH = 2  # 0 lies on every grid, so rounding moves a number by no more than its own magnitude


def largest_score(block: Block) -> float:
    """Of scale * q . k, in magnitude."""
    head = block.q.shape[-1]
    if not isinstance(head, int):
        return math.inf
    return abs(block.scale) * _length(block.q, head) * _length(block.k, head)


def largest_element(value: Value, depth: int = 0) -> float:
    """In magnitude, of a table or of what is looked up in one."""
    root, operation = value.root, value.root.producer
    if root.is_constant:
        return float(np.abs(root.array().astype(np.float32)).max(initial=0))
    if operation is None or depth > _DEEPEST:
        return math.inf
    if operation.kind in ("sin", "cos"):
        return 1
    if found := scaled(operation):
        return abs(found[1]) * largest_element(found[0], depth + 1)
    if operation.kind in ("cast", "gather"):
        return largest_element(operation.inputs[0], depth + 1)
    return math.inf


def _is_in_rows(value: Value, width: int) -> bool:
    """Whether each run of `width` elements of the view is such a run of its root too."""
    rows = exact_div(value.size, width)
    layout = None if rows is None else value.layout.reshaped((rows, width))
    if layout is None or layout.axes[1] != Layout.dense((width,)).axes[0]:
        return False
    starts = (layout.offset, *(factor.stride for factor in layout.axes[0]))
    return all(exact_div(start, width) is not None for start in starts)


def _length(value: Value, width: int, depth: int = 0) -> float:
    """The greatest L2 norm of a run of `width` elements."""
    operation = value.root.producer
    if operation is None or depth > _DEEPEST or not _is_in_rows(value, width):
        return math.sqrt(width) * largest_element(value)

    def of(operand: Value) -> float:
        return _length(operand, width, depth + 1)

    if found := scaled(operation):
        return abs(found[1]) * of(found[0])
    match operation.kind, operation.inputs:
        case "cast", (x,):
            return of(x)
        case "to_grid", (x,):
            return _GROWTH * of(x)
        case "add", (a, b):
            return of(a) + of(b)
        case "rotary", (x, cos, sin) if x.shape[1] == width:
            return max(1, largest_element(cos) + largest_element(sin)) * of(x)
        case "matmul", (_, _, *addend):
            alpha, beta = (abs(operation.attributes.get(name, 1)) for name in ("alpha", "beta"))
            return float(alpha * _projected(operation, width) + beta * sum(map(of, addend)))
    return math.inf


def _projected(product: Operation, width: int) -> float:
    """As `_length`, for norm(x) @ weight. Before its scale and bias, a norm gives sqrt(depth)."""
    x, weight = product.inputs[:2]
    depth, columns = weight.shape[-2:]
    if not (weight.root.is_constant and isinstance(depth, int) and isinstance(columns, int)):
        return math.inf
    shared = all(factor.stride == 0 for axis in weight.layout.axes[:-2] for factor in axis)
    affine = _norm_behind(x, depth)
    if affine is None or columns % width or not shared:
        return math.inf
    matrix = weight.restrided(Layout(weight.layout.axes[-2:], weight.layout.offset)).array()
    by_head = matrix.astype(np.float32).reshape(depth, -1, width).transpose(1, 0, 2)
    scale, bias = affine
    rounds = product.attributes.get("rounding") is not None
    with np.errstate(all="ignore"):
        folded = (by_head * scale[:, None]).astype(float)
        gram = folded.transpose(0, 2, 1) @ folded
        if not np.isfinite(gram).all():
            return math.inf
        gains = np.sqrt(np.abs(np.linalg.eigvalsh(gram)).max(axis=1))
        lengths = math.sqrt(depth) * gains + np.linalg.norm(bias @ by_head, axis=1)
        if rounds:  # the error is no longer than the row
            longest = math.sqrt(depth) * np.abs(scale).max() + np.linalg.norm(bias)
            lengths += longest * np.linalg.norm(by_head, 2, axis=(1, 2))
        return float(lengths.max())


def _norm_behind(x: Value, width: int, depth: int = 0) -> tuple[Array, Array] | None:
    """The scale and the bias with which the rows of `x` come from those that a norm gives."""
    operation, rows = x.root.producer, exact_div(x.root.size, width)
    if operation is None or rows is None or depth > _DEEPEST:
        return None
    if x.dtype not in FLOATS or not _is_in_rows(x, width):
        return None
    vectors = [along(operand, rows, width) for operand in operation.inputs]
    terms = [vector.array().astype(np.float32) for vector in vectors if vector]
    if len(terms) != len(vectors) - 1:
        return None
    if operation.kind == "norm":
        if vectors[0] or operation.attributes["width"] != width:
            return None
        scale = terms[0] if terms else np.ones(width, np.float32)
        bias = terms[1] if len(terms) > 1 else np.zeros(width, np.float32)
        return (scale, bias) if operation.attributes["epsilon"] >= 0 else None
    if operation.kind not in ("cast", "mul", "add"):
        return None
    if (found := _norm_behind(operation.inputs[vectors.index(None)], width, depth + 1)) is None:
        return None
    scale, bias = found
    for term in terms:
        scale, bias = (
            (scale * term, bias * term) if operation.kind == "mul" else (scale, bias + term)
        )
    return scale, bias
