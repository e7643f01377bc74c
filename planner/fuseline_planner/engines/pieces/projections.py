"""A product with constant weights and its bias, which four engines build on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from fuseline_kernels.extents import Extent, product
from fuseline_kernels.problems.functions import Activation
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.tensors import Array
from fuseline_planner.engines.pieces import rotation
from fuseline_planner.engines.pieces.weight_formats import stored_as
from fuseline_planner.graph.layout import Layout, stride_of
from fuseline_planner.graph.values import FLOATS, Operation, Value, along
from fuseline_planner.partition.claims import Claims, Declined
from fuseline_planner.partition.formulas import is_expressible
from fuseline_planner.partition.operands import Operands, in_rows, view
from fuseline_planner.partition.partitions import Call

ACTIVATIONS: dict[str, Activation] = {name: name for name in get_args(Activation)}


@dataclass(frozen=True)
class Projection:
    operations: tuple[Operation, ...]
    x: Value  # (rows, depth)
    weight: Value  # (depth, width)
    factor: float = 1.0
    biases: tuple[tuple[Value, float], ...] = ()  # vectors, each with its factor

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
        return replace(self, weight=weight, biases=biases) if weight and whole else None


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
            raise Declined(operation, "what it adds is not one constant row")
        found = replace(found, biases=((vector, operation.attributes["beta"]),))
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
    while operation and operation.kind in ("add", "sub"):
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


def linear_call(
    claims: Claims,
    projections: Sequence[Projection],
    results: Sequence[Value],
    activation: Activation = "identity",
    rotations: Sequence[Operation] = (),
) -> Call:
    """Fewer results than projections make a gated product; more save the preactivation.

    The result of one of `rotations` takes the place of that of the projection which it turns.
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
    )

    def weights() -> Weights:
        found = {f"weight{i}": projection.matrix() for i, projection in enumerate(projections)}
        if problem.has_bias:
            found |= {f"bias{i}": projection.bias() for i, projection in enumerate(projections)}
        return found

    # Layers may share their weights, as ALBERT's do, and should then share the packed copy.
    terms = (term for p in projections for term in ((p.weight, p.factor), *p.biases))
    key = tuple((value.root, value.layout, factor) for value, factor in terms)
    return operands.call(problem, weights, key)
