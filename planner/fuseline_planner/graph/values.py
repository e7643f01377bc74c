"""Values and operations, the two things that a semantic graph is made of."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias, final

import numpy as np
import onnx_ir as ir

from fuseline_kernels.extents import Extent, Shape, symbols
from fuseline_kernels.tensors import Array, DType, Tensor
from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.quantised import Quantised

# Turns the layout of a view's base into the view's own, if strides can express it.
ViewStep: TypeAlias = Callable[[Layout], Layout | None]

UNKNOWN: DType = np.dtype(np.void)
FLOATS = frozenset(
    kind.numpy()
    for kind in (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
)
# Integer and boolean constants up to this size are read, to see whether they are ramps or masks.
INSPECTED_ELEMENTS = 1 << 22


@dataclass(frozen=True, eq=False)
class Derived:
    """A tensor that the model lacks, and the ONNX operator that lowering makes it with."""

    op_type: str
    inputs: tuple[ir.Value | Derived | Array, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def leaves(self) -> Iterator[ir.Value]:
        for operand in self.inputs:
            if isinstance(operand, Derived):
                yield from operand.leaves()
            elif isinstance(operand, ir.Value):
                yield operand


@final
@dataclass(eq=False, repr=False)
class Value:
    """A storage root, or a view of another value. Only capture changes one."""

    source: ir.Value | Derived | None  # None: no tensor in the model holds just these elements
    dtype: DType
    layout: Layout  # over the root
    ranked: bool = True  # if not, nothing is known of the shape, and `layout` is void
    base: Value | None = None
    step: ViewStep | None = None
    # The rest describes a root.
    producer: Operation | None = None
    load: Callable[[], Array] | None = None  # the elements, where no request changes them
    effort: int = 0  # how many operators `load` evaluates
    symbolic: bool = False  # `load` gives extents
    ramp: Layout | None = None  # each element equals its own address under this layout
    from_data: bool = False  # it depends on a request's elements, not only on its sizes
    quantised: Quantised | None = None  # what `load` makes a matrix from
    derived_from: tuple[Value | Array, ...] = ()  # the operands of a `Derived` source

    def __post_init__(self) -> None:
        self.root: Value = self.base.root if self.base else self

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def size(self) -> Extent:
        return self.layout.size

    @property
    def tensor(self) -> Tensor:
        return Tensor(self.dtype, self.shape)

    @property
    def whole(self) -> Operation | None:
        """The operation whose whole result this is, in order, though perhaps reshaped."""
        return self.root.producer if self.layout.is_dense(self.root.size) else None

    def same_elements(self, other: Value) -> bool:
        ours, theirs = self.layout, other.layout
        return self.root is other.root and (ours.flat, ours.offset) == (theirs.flat, theirs.offset)

    # Views

    def view(self, step: ViewStep, source: Derived | None = None) -> Value | None:
        layout = step(self.layout)
        return layout and Value(source, self.dtype, layout, base=self, step=step)

    def _always(self, step: ViewStep, source: Derived | None = None) -> Value:
        view = self.view(step, source)
        assert view is not None
        return view

    def reshaped(self, shape: Shape) -> Value | None:
        return self if shape == self.shape else self.view(lambda layout: layout.reshaped(shape))

    def broadcast(self, shape: Shape) -> Value:
        return self if shape == self.shape else self._always(lambda layout: layout.broadcast(shape))

    def transposed(self, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return self
        copy = self.derive("Transpose", perm=list(order)).source
        assert not isinstance(copy, ir.Value)
        return self._always(lambda layout: layout.transposed(order), copy)

    def swapped(self) -> Value:
        """With its last two axes exchanged."""
        rank = len(self.shape)
        return self.transposed([*range(rank - 2), rank - 1, rank - 2])

    def restrided(self, layout: Layout) -> Value:
        """Another view of the same root, given by its layout."""
        root = self.root
        return root._always(lambda below: layout if below == root.layout else None)

    def derive(
        self, op_type: str, *others: Value | Array, shape: Shape | None = None, **attributes: Any
    ) -> Value:
        """A new root, of this type, that lowering computes from this value and the others."""
        given = [x.source if isinstance(x, Value) else x for x in (self, *others)]
        sources = tuple(source for source in given if source is not None)
        recipe = Derived(op_type, sources, attributes) if len(sources) == len(given) else None
        layout = Layout.dense(self.shape if shape is None else shape)
        return Value(recipe, self.dtype, layout, derived_from=(self, *others))

    @cached_property
    def _comparisons(self) -> dict[int, Value]:
        return {}

    def equal_to(self, number: int) -> Value:
        """A derived root of booleans. All who ask get the same one, so it is computed once."""
        if number not in self._comparisons:
            equal = self.derive("Equal", np.array(number, self.dtype))
            self._comparisons[number] = replace(equal, dtype=np.dtype(bool))
        return self._comparisons[number]

    def lineage(self) -> list[Value]:
        """The views that lead here, from the root down to this one."""
        line = [self]
        while line[-1].base:
            line.append(line[-1].base)
        return line[::-1]

    def layout_over(self, ancestor: Value, start: Layout | None = None) -> Layout | None:
        """The layout over `ancestor`, if that were dense in memory, or laid out as `start`."""
        line = self.lineage()
        layout: Layout | None = start or Layout.dense(ancestor.shape)
        for view in line[line.index(ancestor) + 1 :]:
            assert view.step is not None
            layout = layout and view.step(layout)
        return layout

    def rebased(self, operand: Value) -> Value | None:
        """The same view of `operand`, which has the shape of this one's root."""
        return operand.view(lambda layout: self.layout_over(self.root, layout))

    # Known elements

    @property
    def is_known(self) -> bool:
        """Whether `array` can give the elements, as numbers or as extents."""
        if self.root.load is None:
            return False
        return not symbols(self.layout.offset, *(n for factor in self.layout.flat for n in factor))

    @property
    def is_constant(self) -> bool:
        return self.is_known and not self.root.symbolic

    def array(self) -> Array:
        """The elements of a known value; a weight is not copied where strides can avoid it."""
        assert self.root.load is not None
        elements = self.root.load()
        if self.base is None:
            return elements
        factors: list[Any] = [factor for axis in self.layout.axes for factor in axis]
        shape: Any = self.shape
        flat = np.arange(elements.size) if self.root.symbolic else elements.reshape(-1)
        start: Any = self.layout.offset
        picked = np.lib.stride_tricks.as_strided(
            flat[start:].view(f"V{flat.itemsize}"),
            [extent for extent, _ in factors],
            [stride * flat.itemsize for _, stride in factors],
            writeable=False,
        )
        picked = picked.reshape(shape).view(flat.dtype)
        return np.asarray(elements.reshape(-1)[picked], object) if self.root.symbolic else picked

    @property
    def is_inspectable(self) -> bool:
        """Whether matchers may read the root. Never float weights, which are not hashed."""
        root = self.root
        limit = 1 if self.dtype in FLOATS else INSPECTED_ELEMENTS
        return root.is_constant and isinstance(root.size, int) and 0 < root.size <= limit

    @cached_property
    def scalar(self) -> float | None:
        """The one number that all of the elements are."""
        if self.base:
            return self.root.scalar
        if not self.is_inspectable:
            return None
        elements = self.array().reshape(-1)
        return float(elements[0]) if (elements[1:] == elements[0]).all() else None


@dataclass(frozen=True, eq=False, repr=False)
class Operation:
    """The operands of an elementwise operation, and a product's batch axes, come broadcast."""

    kind: str  # "opaque" for what only ORT understands
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    nodes: tuple[ir.Node, ...]
    index: int  # rises from producers to consumers
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def result(self) -> Value:
        return self.outputs[0]

    @property
    def name(self) -> str:
        return self.nodes[-1].name or self.nodes[-1].op_type

    def orders(self) -> tuple[tuple[Value, Value], ...]:
        """Both orders of a commutative operation's two operands."""
        a, b = self.inputs
        return (a, b), (b, a)


def made_by(value: Value, *kinds: str) -> Operation | None:
    """The operation of one of these kinds whose whole result `value` is."""
    operation = value.whole
    return operation if operation and operation.kind in kinds else None


def is_quantised(product: Operation) -> bool:
    """Whether a `matmul` has integer weights. Only such a one may have a `rounding` of its rows."""
    return product.inputs[1].root.quantised is not None


def scaled(operation: Operation) -> tuple[Value, float] | None:
    """The operand and the factor, if the operation only multiplies or divides by a number."""
    if operation.kind == "mul":
        found = ((x, c.scalar) for x, c in operation.orders() if c.scalar is not None)
        return next(found, None)
    if operation.kind == "div" and (divisor := operation.inputs[1].scalar):
        return operation.inputs[0], 1 / divisor
    return None


def along(value: Value, outer: Extent, extent: int, inner: Extent = 1) -> Value | None:
    """The vector of a constant that, seen as (outer, extent, inner), varies in the middle only."""
    layout = value.layout.reshaped((outer, extent, inner))
    if layout is None or any(factor.stride != 0 for factor in (*layout.axes[0], *layout.axes[2])):
        return None
    vector = value.restrided(Layout(layout.axes[1:2], layout.offset))
    return vector if vector.is_constant else None
