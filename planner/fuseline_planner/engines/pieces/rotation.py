"""A rotary embedding as a kernel call of its own, or as part of a projection's."""

from collections.abc import Sequence
from dataclasses import replace

from fuseline_kernels.extents import Extent, Shape, exact_div, product
from fuseline_kernels.problems.linear import Rotation
from fuseline_kernels.problems.rotary import Rotary
from fuseline_kernels.tensors import View
from fuseline_planner.graph.values import Operation, Value
from fuseline_planner.partition.claims import Claims, fixed, require
from fuseline_planner.partition.operands import Operands, in_rows, strided
from fuseline_planner.partition.partitions import Call

KINDS = ("rotary", "rotary_embedding")


def _standard(operation: Operation) -> list[Value]:
    """The operands of ONNX's RotaryEmbedding, in the shapes that a raised one has."""
    x, *tables = operation.inputs[:3]
    reason = "its cos and sin tables do not match its input's shape"
    shape: Shape
    places: Shape  # the tables' extents along the first three axes of `shape`
    if len(x.shape) == 4:
        shape = x.shape
        places = (shape[0], 1, shape[2])
    else:
        heads = operation.attributes.get("num_heads", 0)
        shape = (*x.shape[:2], heads, require(exact_div(x.shape[-1], heads), operation, reason))
        places = (*shape[:2], 1)
    rows, pairs = product(shape[:3]), tables[0].shape[-1]
    turned = operation.attributes.get("rotary_embedding_dim") or shape[3]
    require(turned == 2 * pairs, operation, reason)
    found = [x.reshaped((rows, shape[3]))]
    for table in tables:
        for positions in operation.inputs[3:]:
            table = table.derive("Gather", positions, shape=(*positions.shape, pairs))
        spread = require(table.reshaped((*places, 1, pairs)), operation, reason)
        found.append(spread.broadcast((*shape[:3], 2, pairs)).reshaped((rows, 2, pairs)))
    return [require(value, operation, reason) for value in found]


def operands_of(operation: Operation) -> Sequence[Value]:
    """x as (rows, head), and the cosines and the sines as (rows, 2, pairs)."""
    return operation.inputs if operation.kind == "rotary" else _standard(operation)


def _row_axes(batch: Shape, strides: Shape, width: int) -> list[int]:
    """Those axes that step through dense rows of `width`, as far as any do, outermost first."""
    axes: list[int] = []
    step: Extent = width
    while step in strides[: len(batch)] and (axis := strides.index(step)) not in axes:
        axes.insert(0, axis)
        step = step * batch[axis]
    return axes


def in_epilogue(operands: Operands, operation: Operation, rows: Extent, width: int) -> Rotation:
    """The rotation of a product's result, for which it takes the call's next output."""
    x, cos, sin = operands_of(operation)
    head_size = fixed(x.shape[1], operation, "the head size")
    reason = "it does not rotate each row of the projection as whole heads of an even size"
    require(in_rows(1)(x.layout) and head_size % 2 == 0 == width % head_size, operation, reason)
    batch, (x_view, *views) = operands.views(
        [
            (0, x.layout),
            operands.read(cos, strided(2)),
            operands.read(sin, strided(2)),
            operands.write_dense(operation.result, x.shape, keeps_shape=True),
        ]
    )
    axes, heads = _row_axes(batch, x_view.strides, width), width // head_size
    others = [axis for axis, size in enumerate(batch) if axis not in axes and size != 1]
    found = [(batch[axis], x_view.strides[axis]) for axis in others]
    whole = x_view.offset == 0 and product(batch[axis] for axis in axes) == rows
    require(whole and found == ([(heads, head_size)] if heads > 1 else []), operation, reason)
    cos_by_head, sin_by_head, out_by_head = (sum(v.strides[axis] for axis in others) for v in views)
    require(
        cos_by_head == sin_by_head == 0,
        operation,
        "its cos and sin tables differ from head to head",
    )

    def by_row(view: View, *between: Extent) -> View:
        outer = (view.strides[axis] for axis in axes)
        return replace(view, strides=(*outer, *between, *view.strides[len(batch) :]))

    return Rotation(
        batch=tuple(batch[axis] for axis in axes),
        heads=heads,
        head_size=head_size,
        pairs=fixed(cos.shape[2], operation, "the number of rotated pairs"),
        interleaved=bool(operation.attributes.get("interleaved")),
        cos=by_row(views[0]),
        sin=by_row(views[1]),
        out=by_row(views[2], out_by_head),
    )


def rotary_call(claims: Claims, operation: Operation) -> Call:
    x, cos, sin = operands_of(operation)
    operands = Operands(claims, operation)
    batch, (x_view, cos_view, sin_view, out) = operands.views(
        [
            operands.read(x, in_rows(1)),
            operands.read(cos, strided(2)),
            operands.read(sin, strided(2)),
            operands.write_dense(operation.result, x.shape, keeps_shape=True),
        ]
    )
    problem = Rotary(
        inputs=operands.inputs,
        outputs=operands.outputs,
        batch=batch,
        head_size=fixed(x.shape[1], operation, "the head size"),
        pairs=fixed(cos.shape[2], operation, "the number of rotated pairs"),
        interleaved=bool(operation.attributes.get("interleaved")),
        x=x_view,
        cos=cos_view,
        sin=sin_view,
        out=out,
    )
    return operands.call(problem)
