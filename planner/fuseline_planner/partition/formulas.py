"""Spells a value out element by element, as the steps of one elementwise kernel.

The operations that are given are computed in registers, through whatever views lie between them.
A Gather is a lookup, and a Concat is a choice between lookups. All else is read from memory.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from fuseline_kernels.extents import Extent, Shape
from fuseline_kernels.problems.elementwise import (
    CASTS,
    ON_INTEGERS,
    Elementwise,
    Lookup,
    Ramp,
    Step,
)
from fuseline_kernels.problems.functions import FUNCTIONS
from fuseline_kernels.tensors import DType, View
from fuseline_planner.graph import ramps
from fuseline_planner.graph.layout import Layout, align, stride_of
from fuseline_planner.graph.values import FLOATS, Operation, Value, is_quantised
from fuseline_planner.partition.claims import Claims, require
from fuseline_planner.partition.operands import Operands
from fuseline_planner.partition.partitions import Call

Term: TypeAlias = int | float  # a register or a constant
Emit: TypeAlias = Callable[..., int]
MOST_PARTS = 16  # of a Concat
_INT64 = np.dtype(np.int64)


def _clamped_line(emit: Emit, x: Term, alpha: float, beta: float) -> int:
    return emit("min", emit("max", emit("add", emit("mul", x, alpha), beta), 0.0), 1.0)


def _leaky(emit: Emit, x: Term, slope: Term) -> int:
    return emit("where", emit("less", x, 0.0), emit("mul", x, slope), x)


def _sign(emit: Emit, x: Term) -> int:
    not_positive = emit("where", emit("less", x, 0.0), -1.0, x)
    return emit("where", emit("less", 0.0, x), 1.0, not_positive)


def _to_grid(emit: Emit, given: Mapping[str, Any], x: Term) -> int:
    grid = given["grid"]
    steps = emit("max", emit("round", emit("div", x, grid.scale)), float(grid.lowest))
    return emit("mul", emit("min", steps, float(grid.highest)), grid.scale)


def _dequantise(emit: Emit, given: Mapping[str, Any], x: Term) -> int:
    return emit("mul", emit("sub", emit("float32", x), given["zero"]), given["scale"])


def _folded(function: str) -> Callable[..., Term]:
    def fold(emit: Emit, given: Mapping[str, Any], total: Term, *others: Term) -> Term:
        for other in others:
            total = emit(function, total, other)
        return total

    return fold


# Kinds that are no single function of the kernels', as (emit, attributes, *operands) -> result.
COMPOUND: dict[str, Callable[..., Term]] = {
    "clip": lambda emit, given, x, low, high: emit("min", emit("max", x, low), high),
    "dequantise": _dequantise,
    "hardsigmoid": lambda emit, given, x: _clamped_line(emit, x, given["alpha"], given["beta"]),
    "hardswish": lambda emit, given, x: emit("mul", x, _clamped_line(emit, x, 1 / 6, 0.5)),
    "leakyrelu": lambda emit, given, x: _leaky(emit, x, given["alpha"]),
    "prelu": lambda emit, given, x, slope: _leaky(emit, x, slope),
    "sign": lambda emit, given, x: _sign(emit, x),
    "to_grid": _to_grid,
    **{f"{name}_of_many": _folded(name) for name in ("add", "max", "min")},
}
KINDS = frozenset({*FUNCTIONS, *COMPOUND, "cast"})
_INTEGER_KINDS = ON_INTEGERS | {"neg", "clip", "add_of_many", "max_of_many", "min_of_many"}


def _is_integer(value: Value) -> bool:
    return value.dtype.kind in "iu"


def _gathers_elements(operation: Operation) -> bool:
    node = operation.nodes[-1]
    return (operation.kind, node.domain, node.op_type) == ("opaque", "", "GatherElements")


def _is_copy(operation: Operation) -> bool:
    """A view that strides can express only once its operand is dense."""
    return operation.kind == "opaque" and "step" in operation.attributes


def is_expressible(operation: Operation) -> bool:
    """Whether a formula can compute it, on a kernel that has integers, casts and lookups."""
    kind, inputs = operation.kind, operation.inputs
    ends = (*inputs, *operation.outputs)
    if not all(value.ranked and (value.dtype.name in CASTS or value.scalar) for value in ends):
        return False
    if kind == "concat":
        return len(inputs) <= MOST_PARTS
    if _is_copy(operation):
        return isinstance(inputs[0].source, ir.Value) and all(end.size != 0 for end in ends)
    if kind == "matmul":  # an outer product
        plain = len(inputs) == 2 and not is_quantised(operation)
        return plain and inputs[0].shape[-1] == 1 and operation.result.dtype in FLOATS
    if _gathers_elements(operation):
        return operation.result.shape == inputs[1].shape and all(x.size != 0 for x in inputs)
    numbers = inputs[:1] if kind == "pow" and inputs[1].scalar is not None else inputs
    if kind in ("gather", "cast", "dequantise"):
        return True
    return kind in (_INTEGER_KINDS if any(map(_is_integer, numbers)) else KINDS)


def tables_of(operation: Operation) -> tuple[Value, ...]:
    """The operands that it looks elements up in, which must be in memory."""
    if operation.kind == "concat":
        return operation.inputs
    has_one = operation.kind == "gather" or _gathers_elements(operation) or _is_copy(operation)
    return operation.inputs[:1] if has_one else ()


@dataclass(frozen=True)
class _Table:
    """A lookup, before it is known which tensor it reads."""

    data: Value
    axis: int
    first: Value  # what index 0 gives at each element of the result
    index: int


class Formula:
    """Raises `Declined` where strides can't express a view between two of the operations."""

    def __init__(self, anchor: Operation, result: Value, computed: Collection[Operation]) -> None:
        self._anchor, self._size, self._computed = anchor, result.size, computed
        # Until they have all been found, operands have the registers -1, -2 and so on.
        self._operands: list[Value | Layout] = []  # a layout is a ramp
        self._steps: list[Step | _Table] = []
        self._terms: dict[object, Term] = {}
        term = self._term(result)
        self._result = term if isinstance(term, int) else self._emit("identity", term)

    @property
    def reads(self) -> int:
        """How many times it reads memory for each element."""
        tables = sum(isinstance(step, _Table) for step in self._steps)
        return tables + sum(isinstance(operand, Value) for operand in self._operands)

    @property
    def shares_axes(self) -> bool:
        """Whether all its views split the elements alike, so that none has to be made first."""
        return align([layout.flat for layout in self._layouts()]) is not None

    def _layouts(self) -> list[Layout]:
        read = [*self._operands, *(step.first for step in self._steps if isinstance(step, _Table))]
        own = Layout.dense((self._size,))
        return [own, *(each.layout if isinstance(each, Value) else each for each in read)]

    def problem(self, operands: Operands) -> Elementwise:
        """Takes the slots for what it reads. The caller has taken the output's."""
        anchor, nearest = self._anchor, not self.shares_axes
        tables = [step for step in self._steps if isinstance(step, _Table)]
        placed = [
            operands.read(each.reshaped((self._size,)), lambda _: True, nearest)
            if isinstance(each, Value)
            else (0, Layout((each.flat,), each.offset))
            for each in (*self._operands, *(table.first for table in tables))
        ]
        shape, views = operands.views(placed) if placed else ((self._size,), [])
        count = len(self._operands)

        def register(term: int) -> int:
            return ~term if term < 0 else count + term

        def numbered(step: Step | _Table) -> Step | Lookup:
            if isinstance(step, Step):
                given = (register(x) if isinstance(x, int) else x for x in step.arguments)
                return Step(step.function, tuple(given))
            view = views[count + tables.index(step)]
            layout = step.data.layout_over(operands.tensor(view.slot))
            stride = require(
                layout and stride_of(layout.axes[step.axis]),
                anchor,
                "the axis that it indexes has no single stride",
            )
            return Lookup(view, register(step.index), stride, step.data.shape[step.axis])

        read: list[View | Ramp] = [
            view if isinstance(operand, Value) else Ramp(view.strides, view.offset)
            for operand, view in zip(self._operands, views, strict=False)
        ]
        return Elementwise(
            inputs=operands.inputs,
            outputs=operands.outputs,
            shape=shape,
            operands=tuple(read),
            steps=tuple(map(numbered, self._steps)),
            results=(register(self._result),),
        )

    def _emit(self, function: str, *arguments: Term) -> int:
        self._steps.append(Step(function, arguments))
        return len(self._steps) - 1

    def _operand(self, operand: Value | Layout) -> int:
        if operand not in self._operands:
            self._operands.append(operand)
        return ~self._operands.index(operand)

    def _integer(self, number: Extent) -> int:
        return self._operand(Layout.of((self._size,), [0], number))

    def _term(self, value: Value) -> Term:
        """Only the order of the value's elements matters here, and not its shape."""
        key = (value.root, value.layout.flat, value.layout.offset)
        if key not in self._terms:
            self._terms[key] = self._spelled(value)
        return self._terms[key]

    def _spelled(self, value: Value) -> Term:
        root = value.root
        if root.symbolic and root.size == 1 and value.dtype in FLOATS:
            return self._emit("float32", self._integer(root.array().item()))
        if _is_integer(value) and (ramp := ramps.ramp_of(value)):
            return self._operand(ramp)
        if not _is_integer(value) and value.scalar is not None:
            return value.scalar
        if root.producer is None or root.producer not in self._computed:
            return self._operand(value)
        operation = root.producer
        if tables_of(operation):
            return self._looked_up(operation, value)
        inputs = [operand.broadcast(root.shape) for operand in operation.inputs]
        if operation.kind == "pow" and (exponent := inputs[1].scalar) is not None:
            return self._emit("pow", self._term(self._seen(value, inputs[0])), exponent)
        term = self._applied(operation, [self._term(self._seen(value, x)) for x in inputs])
        wraps = _is_integer(value) and value.dtype != _INT64 and operation.kind != "cast"
        return self._emit(value.dtype.name, term) if wraps else term

    def _seen(self, value: Value, operand: Value | None) -> Value:
        """An operand of the operation behind `value`, through the same view."""
        seen = operand if value.whole else operand and value.rebased(operand)
        return require(seen, self._anchor, "one of its operands can't be read as a strided view")

    def _applied(self, operation: Operation, terms: list[Term]) -> Term:
        kind, result = operation.kind, operation.result
        if kind == "cast":
            exact = _widens(operation.inputs[0].dtype, result.dtype)
            return self._emit("identity" if exact else result.dtype.name, *terms)
        if kind == "matmul":
            product, factor = self._emit("mul", *terms), operation.attributes.get("alpha", 1)
            return product if factor == 1 else self._emit("mul", product, float(factor))
        if kind == "neg" and _is_integer(result):
            return self._emit("sub", self._integer(0), *terms)
        if compound := COMPOUND.get(kind):
            return compound(self._emit, operation.attributes, *terms)
        return self._emit(kind, *terms)

    def _looked_up(self, operation: Operation, value: Value) -> Term:
        if operation.kind == "concat":
            return self._joined(operation, value)
        if _is_copy(operation):
            data = operation.inputs[0]
            dense = Value(data.source, data.dtype, Layout.dense(data.shape))
            return self._term(self._seen(value, dense.view(operation.attributes["step"])))
        (data, indices), shape = operation.inputs, operation.result.shape
        if operation.kind == "gather":
            axis = operation.attributes["axis"]
            rank, behind = len(indices.shape), len(data.shape) - axis - 1
            first = data.view(lambda layout: layout.indexed(axis, _zeros(shape[axis:][:rank])))
            lined_up = indices.reshaped((*indices.shape, *[1] * behind))
            given = self._seen(value, lined_up and lined_up.broadcast(shape))
        else:
            axis = (operation.nodes[-1].attributes.get_int("axis") or 0) % len(shape)
            first, given = _first(data, axis, shape), self._seen(value, indices)
        index = self._term(given)  # a negative one counts from the end
        wrapped = self._emit("add", index, self._integer(data.shape[axis]))
        index = self._emit("where", self._emit("less", index, self._integer(0)), wrapped, index)
        return self._lookup(_Table(data, axis, self._seen(value, first), index))

    def _joined(self, concat: Operation, value: Value) -> Term:
        shape, axis = concat.result.shape, concat.attributes["axis"]
        along = Layout.of(shape, [int(place == axis) for place in range(len(shape))])
        start: Extent = 0
        found: int | None = None
        for part in concat.inputs:
            places = Value(None, _INT64, Layout.dense(shape), ramp=replace(along, offset=-start))
            ramp = ramps.ramp_of(self._seen(value, places))
            index = self._operand(
                require(
                    ramp, self._anchor, "the inputs of its Concat can't be read as strided views"
                )
            )
            first = self._seen(value, _first(part, axis, shape))
            own = self._lookup(_Table(part, axis, first, index))
            if found is not None:
                own = self._emit("where", self._emit("less", index, self._integer(0)), found, own)
            found, start = own, start + part.shape[axis]
        assert found is not None
        return found

    def _lookup(self, table: _Table) -> int:
        self._steps.append(table)
        return len(self._steps) - 1


def formula_call(claims: Claims, operations: Sequence[Operation]) -> Call:
    """The call that computes the result of the last of the operations."""
    last = operations[-1]
    operands = Operands(claims, last)
    operands.write_dense(last.result)
    problem = Formula(last, last.result, operations).problem(operands)
    extends_cache = len(operations) == 1 and _extends_cache(claims, last)
    return operands.call(replace(problem, extends_cache=extends_cache))


def _extends_cache(claims: Claims, operation: Operation) -> bool:
    """Whether it appends computed rows to an input, for attention to read."""
    computed = [operand.root.producer is not None for operand in operation.inputs]
    readers = {reader.kind for reader, _ in claims.graph.uses(operation.result) if reader}
    appends = operation.kind == "concat" and computed == [False, True]
    return appends and operation.result.dtype in FLOATS and bool(readers & {"matmul", "attention"})


def _widens(source: DType, target: DType) -> bool:
    """Whether a register needs no change to hold the one type as the other."""
    is_float = source in FLOATS or source.kind == "b"
    return is_float and target in FLOATS and source.itemsize < target.itemsize


def _zeros(shape: Shape) -> Layout:
    return Layout.of(shape, [0] * len(shape))


def _first(data: Value, axis: int, shape: Shape) -> Value | None:
    """Its first slice along the axis, repeated to fill the shape."""
    if (data.shape[:axis], data.shape[axis + 1 :]) != (shape[:axis], shape[axis + 1 :]):
        return None
    return data.view(lambda layout: layout.indexed(axis, _zeros(shape[axis : axis + 1])))
