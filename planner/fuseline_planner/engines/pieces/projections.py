"""A product with constant weights and its bias, which four engines build on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from fuseline_kernels.extents import Extent, product
from fuseline_kernels.problems.functions import Activation
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.problems.quantisation import Grid, RowRounding
from fuseline_kernels.problems.weight_formats import IntegerFormat
from fuseline_kernels.tensors import Array
from fuseline_planner.engines.pieces import rotation
from fuseline_planner.engines.pieces.integer_weights import IntegerWeight
from fuseline_planner.engines.pieces.weight_formats import stored_as
from fuseline_planner.graph.layout import Layout, stride_of
from fuseline_planner.graph.values import FLOATS, Operation, Value, along, is_quantised
from fuseline_planner.partition.claims import Claims, Declined, require
from fuseline_planner.partition.formulas import is_expressible
from fuseline_planner.partition.operands import Operands, in_rows, view
from fuseline_planner.partition.partitions import Call
from fuseline_planner.rewriting.quantised.unrounding import is_unrounded

ACTIVATIONS: dict[str, Activation] = {name: name for name in get_args(Activation)}


@dataclass(frozen=True)
class Projection:
    operations: tuple[Operation, ...]
    x: Value  # (rows, depth)
    weight: Value  # (depth, width)
    factor: float = 1.0
    biases: tuple[tuple[Value, float], ...] = ()  # vectors, each with its factor
    grid: Grid | None = None  # that the product is rounded to, before the biases

    @property
    def result(self) -> Value:
        return self.operations[-1].result

    @property
    def rows(self) -> Extent:
        return self.x.shape[0]

    @property
    def size(self) -> tuple[int, int]:
        depth, width = self.weight.shape
        assert isinstance(depth, int) and isinstance(width, int)
        return depth, width

    @property
    def integers(self) -> IntegerWeight | None:
        return IntegerWeight.of(self.weight)

    @property
    def rounding(self) -> RowRounding:
        return self.operations[0].attributes.get("rounding")

    def goes_with(self, other: "Projection") -> bool:
        """Whether one kernel can compute both: their rows and their weights' formats agree."""
        ours, theirs = (
            p.integers and replace(p.integers.format, zero_points="none") for p in (self, other)
        )
        return self.x.same_elements(other.x) and (ours, self.rounding) == (theirs, other.rounding)

    def arrays(self) -> Weights:
        stored = self.integers.arrays(self.factor) if self.integers else {"weight": self.matrix()}
        return {**stored, "bias": self.bias()}

    def matrix(self) -> Array:
        weight = self.weight.array()
        return weight if self.factor == 1 else weight.astype(np.float32) * np.float32(self.factor)

    def bias(self) -> Array:
        terms = (vector.array().astype(np.float32) * factor for vector, factor in self.biases)
        return sum(terms, np.zeros(self.size[1], np.float32))

    def columns(self, part: Value) -> "Projection | None":
        """The projection onto just those columns of the result that `part` holds."""
        width = part.shape[-1] if part.shape else 1
        picked = column_range(part, self.rows, width, self.size[1])
        if picked is None:
            return None

        def cut(value: Value) -> Value | None:
            return value.view(lambda layout: layout.indexed(len(layout.axes) - 1, picked))

        weight, vectors = cut(self.weight), [cut(vector) for vector, _ in self.biases]
        biases = tuple((v, f) for v, (_, f) in zip(vectors, self.biases, strict=True) if v)
        whole = weight and len(biases) == len(vectors)
        return (
            replace(self, weight=weight, biases=biases)
            if weight and whole and (IntegerWeight.of(weight) or not self.integers)
            else None
        )


def column_range(part: Value, rows: Extent, width: Extent, pitch: int) -> Layout | None:
    """Which columns `part` takes from every row of its root, as a ramp."""
    layout = part.layout.reshaped((rows, width))
    if layout is None or not isinstance(layout.offset, int):
        return None
    if layout.axes[0] != Layout.of((rows,), [pitch]).axes[0] or stride_of(layout.axes[1]) is None:
        return None
    return Layout(layout.axes[1:], layout.offset)


def _bare(operation: Operation) -> Projection | None:
    a, b = operation.inputs[:2]
    shared = all(factor.stride == 0 for axis in b.layout.axes[:-2] for factor in axis)
    weight = b.restrided(Layout(b.layout.axes[-2:], b.layout.offset))
    if not shared or not weight.is_constant or a.dtype not in FLOATS or a.root.load:
        return None
    x = a.reshaped((product(a.shape[:-1]), a.shape[-1]))
    return x and Projection((operation,), x, weight, operation.attributes.get("alpha", 1.0))


def projection_at(claims: Claims, operation: Operation) -> Projection | None:
    """The projection that starts at this product, with every bias that follows it."""
    found = _bare(operation)
    if found is None or operation in claims.owners:
        return None
    if claims.target == "cuda" and is_expressible(operation):
        return None  # an outer product, as of positions, which tensor cores would round
    for addend in operation.inputs[2:]:
        vector = along(addend, found.rows, found.size[1])
        if vector is None:
            raise Declined(operation, "its bias is not one constant row")
        found = replace(found, biases=((vector, operation.attributes["beta"]),))
    if is_quantised(operation):
        require(found.integers, operation, "it does not read whole columns of its integer weights")
        if not found.biases and (step := claims.following(found.result, "to_grid")):
            found = replace(found, operations=(operation, step[0]), grid=step[0].attributes["grid"])
    while step := claims.following(found.result, "add", "sub"):
        addition, ours = step
        other = addition.inputs[ours is addition.inputs[0]]
        vector = along(other, found.rows, found.size[1])
        if vector is None or (addition.kind == "sub" and other is addition.inputs[0]):
            break
        bias = (vector, -1.0 if addition.kind == "sub" else 1.0)
        found = replace(
            found, operations=(*found.operations, addition), biases=(*found.biases, bias)
        )
    return found


def projection_behind(claims: Claims, value: Value) -> Projection | None:
    """The projection of whose result `value` is a view."""
    operation = value.root.producer
    while operation and operation.kind in ("add", "sub", "to_grid"):
        varying = [x for x in operation.inputs if not x.root.load]
        operation = varying[0].whole if len(varying) == 1 else None
    if operation is None or operation.kind != "matmul":
        return None
    found = projection_if_plain(claims, operation)
    return found if found and found.result is value.root else None


def projection_if_plain(claims: Claims, operation: Operation) -> Projection | None:
    """As `projection_at`, for engines that leave it to `linear_epilogue` to report a miss."""
    try:
        return projection_at(claims, operation)
    except Declined:
        return None


def _integer_format(projections: Sequence[Projection]) -> IntegerFormat | None:
    """The one with the most general zero points, which holds the others too."""
    formats = (p.integers.format for p in projections if p.integers)
    kinds = ("none", "integer", "float")
    return max(formats, key=lambda each: kinds.index(each.zero_points), default=None)


def _row_rounding(claims: Claims, first: Projection, integers: IntegerFormat) -> RowRounding:
    """Where the kernels may choose, they quantise 8-bit columns afresh, and keep other weights."""
    if not is_unrounded(claims.graph.model):
        return first.rounding
    return None if (integers.bits, integers.block) == (8, first.size[0]) else "by_block"


def linear_call(
    claims: Claims,
    projections: Sequence[Projection],
    results: Sequence[Value],
    activation: Activation = "identity",
    rotations: Sequence[Operation] = (),
) -> Call:
    """With fewer results than projections the call is gated; with more it saves the preactivation.

    The result of one of `rotations` replaces the result of the projection that it rotates.
    """
    first = projections[0]
    operands = Operands(claims, first.operations[0])
    x = view(operands.read(first.x, in_rows(2)))
    turned = []
    for slot, result in enumerate(results):
        if result.producer and result.producer in rotations:
            width = projections[slot].size[1]
            turned.append(rotation.in_epilogue(operands, result.producer, first.rows, width))
        else:
            operands.write_dense(result)
    exact = all(projection.factor == 1 for projection in projections)
    integers, grids = _integer_format(projections), tuple(p.grid for p in projections)
    problem = Linear(
        inputs=operands.inputs,
        outputs=operands.outputs,
        x=x,
        rows=first.rows,
        depth=first.size[0],
        widths=tuple(projection.size[1] for projection in projections),
        has_bias=any(projection.biases for projection in projections),
        activation=activation,
        gated=len(results) < len(projections),
        saves_preactivation=len(results) > len(projections),
        weight_format=stored_as(claims.graph, [p.weight for p in projections]) if exact else "fp32",
        rotations=tuple(turned),
        integers=integers,
        row_rounding=_row_rounding(claims, first, integers) if integers else None,
        product_grids=grids if any(grids) else (),
    )

    def weights() -> Weights:
        found = {
            f"{name}{i}": array
            for i, projection in enumerate(projections)
            for name, array in projection.arrays().items()
        }
        return {name: found[name] for name in problem.weight_shapes()}

    # Layers may share their weights, as ALBERT's do, and should then share the packed copy.
    terms = (term for p in projections for term in ((p.weight, p.factor), *p.biases))
    key = tuple((value.root, value.layout, factor) for value, factor in terms)
    return operands.call(problem, weights, key)
