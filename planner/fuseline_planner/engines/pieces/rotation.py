"""The kernel call for a rotary embedding, in front of attention or alone."""

from fuseline_kernels.extents import Shape, exact_div, product
from fuseline_kernels.problems.rotary import Rotary
from fuseline_planner.graph.values import Operation, Value
from fuseline_planner.partition.claims import Claims, fixed, require
from fuseline_planner.partition.operands import Operands, in_rows, strided
from fuseline_planner.partition.partitions import Call

KINDS = ("rotary", "rotary_embedding")


def _standard(operation: Operation) -> list[Value]:
    """The operands of ONNX's RotaryEmbedding, in the shapes that a raised one has."""
    x, *tables = operation.inputs[:3]
    reason = "its tables do not fit its input"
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


def rotary_call(claims: Claims, operation: Operation) -> Call:
    x, cos, sin = operation.inputs if operation.kind == "rotary" else _standard(operation)
    operands = Operands(claims, operation)
    batch, (x_view, cos_view, sin_view, out) = operands.views(
        [
            operands.read(x, in_rows(1)),
            operands.read(cos, strided(2)),
            operands.read(sin, strided(2)),
            operands.write_dense(operation.result, x.shape),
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
