"""Binds the values of a match to the inputs and outputs of one kernel call."""

from collections.abc import Callable, Hashable, Mapping, Sequence

import onnx_ir as ir

from fuseline_kernels.extents import Shape
from fuseline_kernels.problems.problem import Problem, Weights
from fuseline_kernels.tensors import Tensor, View
from fuseline_planner.graph.layout import Layout, align, stride_of
from fuseline_planner.graph.values import Derived, Operation, Value
from fuseline_planner.partition.claims import Claims, require
from fuseline_planner.partition.partitions import Call

Placed = tuple[int, Layout]  # a slot, and the layout of a value in that slot's tensor
Accept = Callable[[Layout], bool]


def strided(axes: int) -> Accept:
    """Each of the last `axes` axes has one stride."""
    return lambda layout: all(len(axis) <= 1 for axis in layout.axes[len(layout.axes) - axes :])


def in_rows(axes: int) -> Accept:
    """As `strided`, and the last axis is contiguous."""
    return lambda layout: strided(axes)(layout) and all(f.stride == 1 for f in layout.axes[-1])


class Operands:
    def __init__(self, claims: Claims, anchor: Operation) -> None:
        self._claims, self._anchor = claims, anchor
        self._inputs: list[Value] = []
        self._outputs: dict[ir.Value, Tensor] = {}

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(value.tensor for value in self._inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self._outputs.values())

    def tensor(self, slot: int) -> Value:
        return self._inputs[slot]

    def read(self, value: Value | None, accept: Accept, nearest: bool = False) -> Placed:
        found = [p for p in self._claims.placements(value) if accept(p[1])] if value else []
        require(bool(found), self._anchor, "one of its operands can't be read as a strided view")
        tensor, layout = found[-1 if nearest else 0]
        if tensor not in self._inputs:
            self._inputs.append(tensor)
        return self._inputs.index(tensor), layout

    def read_dense(self, value: Value, shape: Shape | None = None) -> None:
        """Takes the next slot for a tensor that holds just these elements, in order."""
        found = (
            tensor
            for tensor, layout in self._claims.placements(value)
            if layout.is_dense(tensor.size) and shape in (None, tensor.shape)
        )
        self._inputs.append(
            require(next(found, None), self._anchor, "an operand is not contiguous")
        )

    def write(self, result: Value | None, accept: Accept) -> Placed:
        """Takes the next output, for the farthest permutation of the result that will do.

        `result` is a view of all of a root, in the shape that the kernel computes it in.
        """
        for source, tensor, landing in self._claims.landings(result.root) if result else ():
            if result and (layout := result.layout_over(result.root, landing)) and accept(layout):
                self._outputs[source] = tensor.tensor
                return len(self._outputs) - 1, layout
        return require(
            None,
            self._anchor,
            "the kernel can't write its result in the layout that the model needs",
        )

    def write_dense(
        self, result: Value, shape: Shape | None = None, *, keeps_shape: bool = False
    ) -> Placed:
        """Takes the next output, which may be a Reshape of the result unless `keeps_shape`."""
        shape = result.shape if shape is None else shape
        if not isinstance(result.source, ir.Value):
            return self.write(result.reshaped(shape), lambda layout: layout.is_dense(result.size))
        tensor, source = result, result.source
        is_open = not keeps_shape and result.root not in self._claims.read
        if self._claims.target == "cuda" and is_open:  # ORT's Reshape to an output is a copy
            for name, last, _ in self._claims.landings(result.root):
                if name.is_graph_output() and last.same_elements(result):
                    tensor, source = last, name
        self._outputs[source] = tensor.tensor
        return len(self._outputs) - 1, Layout.dense(shape)

    def views(self, placed: Sequence[Placed]) -> tuple[Shape, list[View]]:
        """Splits the first axis of each layout into the same batch axes, each with one stride."""
        aligned = align([layout.axes[0] for _, layout in placed])
        batch, strides = require(aligned, self._anchor, "its operands split the batch differently")
        return batch, [
            View(slot, (*outer, *_strides(layout, 1)), layout.offset)
            for (slot, layout), outer in zip(placed, strides, strict=True)
        ]

    def call(
        self,
        problem: Problem,
        weights: Callable[[], Weights] = dict,
        weight_key: Hashable = None,
        rewrites: Mapping[ir.Value, Derived] | None = None,
    ) -> Call:
        inputs: list[ir.Value] = []
        derived: dict[int, Derived] = {}
        for slot, source in enumerate(value.source for value in self._inputs):
            if isinstance(source, Derived):
                derived[slot], source = source, next(source.leaves())
            assert source is not None
            inputs.append(source)
        outputs = tuple(self._outputs)
        return Call(problem, tuple(inputs), outputs, weights, weight_key, derived, rewrites or {})


def _strides(layout: Layout, start: int = 0) -> Shape:
    """A last axis of extent 1 is given stride 1, which is what kernels ask of a row."""
    strides = [stride_of(axis) or 0 for axis in layout.axes[start:]]
    return (*strides[:-1], 1) if strides and not layout.axes[-1] else tuple(strides)


def view(placed: Placed) -> View:
    slot, layout = placed
    return View(slot, _strides(layout), layout.offset)
