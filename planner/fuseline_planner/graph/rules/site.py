"""One node, as its rule sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx_ir as ir

from fuseline_kernels.extents import Extent, Shape, Symbolic, product
from fuseline_kernels.tensors import Array, DType
from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.symbols import Symbols, Unreadable
from fuseline_planner.graph.values import Operation, Value, ViewStep

SMALL = 256  # elements; shapes, axes and the like, which are worth computing at once
MOST_EFFORT = 64  # operators that we evaluate for one constant; ORT folds deeper ones
T = TypeVar("T")


class UnknownFormat(Unreadable):
    """The message says what a quantised node has that no kernel takes. It is a near miss."""


def need(found: T | None) -> T:
    if found is None:
        raise Unreadable
    return found


def is_small(value: Value) -> bool:
    return value.is_known and isinstance(value.size, int) and value.size <= SMALL


def _as(number: float, dtype: DType) -> Any:
    return np.array(number).astype(dtype).item()


def known(elements: Any, dtype: DType) -> Value:
    """A root with these elements, which are numbers or extents."""
    array = np.asarray(elements)
    symbolic = array.dtype == object and any(isinstance(e, Symbolic) for e in array.flat)
    if symbolic:
        typed = np.frompyfunc(lambda e: e if isinstance(e, Symbolic) else _as(e, dtype), 1, 1)
        array = np.asarray(typed(array), object)
    else:
        array = array.astype(dtype)
    return Value(None, dtype, Layout.dense(array.shape), load=lambda: array, symbolic=symbolic)


def deferred(
    compute: Callable[..., Array], operands: Sequence[Value], dtype: DType, shape: Shape
) -> Value:
    """A constant that is computed from others when it is read. A large one is not kept.

    Nothing is computed from a quantised matrix, which would then be held as floats.
    """
    effort = 1 + sum(operand.root.effort for operand in operands)
    if effort > MOST_EFFORT or any(operand.root.quantised for operand in operands):
        raise Unreadable

    def load() -> Array:
        with np.errstate(all="ignore"):
            arrays = (operand.array() for operand in operands)
            return np.asarray(compute(*arrays)).astype(dtype, order="C")

    size = product(shape)
    keep = isinstance(size, int) and size <= SMALL
    return Value(
        None, dtype, Layout.dense(shape), load=cache(load) if keep else load, effort=effort
    )


@dataclass(frozen=True)
class Site:
    node: ir.Node
    index: int
    opset: int
    inputs: Sequence[Value | None]
    symbols: Symbols
    values: Mapping[ir.Value, Value]  # all that were read so far
    earlier: tuple[ir.Node, ...] = ()  # the nodes that are read as one with this one

    def __getitem__(self, position: int) -> Value:
        return need(self.optional(position))

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def operands(self) -> list[Value]:
        return [value for value in self.inputs if value]

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self.node.attributes.get(name)
        return default if found is None else found.value

    def axis(self, default: int, rank: int | None = None) -> int:
        return self.axes([self.attribute("axis", default)], rank)[0]

    def axes(self, given: Sequence[int], rank: int | None = None) -> list[int]:
        rank = len(self[0].shape) if rank is None else rank
        if not all(-rank <= axis < rank for axis in given):
            raise Unreadable
        return [axis % rank for axis in given]

    def extents(self, position: int) -> list[Extent]:
        if not is_small(self[position]):
            raise Unreadable
        elements = self[position].array().reshape(-1).tolist()
        if not all(isinstance(e, int | Symbolic) or float(e).is_integer() for e in elements):
            raise Unreadable
        return [e if isinstance(e, Symbolic) else int(e) for e in elements]

    def integers(self, position: int, attribute: str = "") -> list[int] | None:
        """A list that is an input in newer opsets and an attribute in older ones."""
        if self.optional(position) is None:
            given = self.attribute(attribute)
            return None if given is None else list(given)
        extents = self.extents(position)
        return [need(extent if isinstance(extent, int) else None) for extent in extents]

    def uses_only_first_output(self) -> bool:
        return not any(value.uses() or value.is_graph_output() for value in self.node.outputs[1:])

    def view(self, step: ViewStep, shape: Shape) -> Value:
        """A view of the first input, or a copy where strides can't express it."""
        base = self[0]
        found = base.view(step)
        return found or self.operation("opaque", self.operands, base.dtype, shape, step=step)

    def operation(
        self, kind: str, inputs: Sequence[Value], dtype: DType, shape: Shape, **attributes: Any
    ) -> Value:
        result = Value(None, dtype, Layout.dense(shape))
        if any(value.size == 0 for value in (*inputs, result)):
            kind = "opaque"  # there is no work to fuse
        self.produce(kind, inputs, [result], **attributes)
        return result

    def produce(
        self, kind: str, inputs: Sequence[Value], results: Sequence[Value], **attributes: Any
    ) -> None:
        operation = Operation(
            kind, tuple(inputs), tuple(results), (*self.earlier, self.node), self.index, attributes
        )
        for result in results:
            result.producer = operation
            result.from_data = any(value.root.from_data for value in inputs)


Rule: TypeAlias = Callable[[Site], Value | Sequence[Value]]
