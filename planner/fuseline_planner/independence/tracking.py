"""Follows one axis from the inputs to the outputs, for as long as no operation mixes along it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from fuseline_kernels.extents import Extent, Guard, atoms_in, exact_div, symbols
from fuseline_planner.graph import ramps
from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.graph.values import Operation, Value
from fuseline_planner.independence import strides
from fuseline_planner.independence.axis_maps import AxisMap, Labelled, axis_map
from fuseline_planner.rewriting.origins import uploaded

# Operators whose way of mixing is explained by name.
_BY_TENSOR = "quantises by the range of its whole input"
_KNOWN_CAUSES = {
    "DynamicQuantizeLinear": _BY_TENSOR,
    "NonZero": "lists positions from its whole input",
}


class NotIndependent(Exception):
    """Elements at one position along the axis may depend on those at another."""


@dataclass(frozen=True)
class TrackedAxis:
    """Where the axis runs in an operation: along a labelled axis, `steps` elements at a time."""

    label: Hashable
    steps: Extent


class AxisTracker:
    """A root that is in neither `strides` nor `mixed` has nothing to do with the axis."""

    noun: ClassVar[str]  # what the axis counts
    outermost: ClassVar[bool]  # where it probably is, in an axis that it was merged into
    may_count: ClassVar[bool]  # whether a result may depend on its own position along the axis

    def __init__(self, graph: SemanticGraph, axis: Extent, inputs: Mapping[Value, Extent]) -> None:
        self.graph, self.axis = graph, axis
        self.strides = dict(inputs)
        self.mixed: dict[Value, str] = {}
        self.varying = symbols(axis)  # and, later, the extents that depend on a mixed value

    def run(self) -> None:
        for operation in self.graph.operations:
            try:
                self.step(operation)
            except NotIndependent as refusal:
                self.mark_mixed(operation, str(refusal))

    def mark_mixed(self, operation: Operation, reason: str) -> None:
        self.mixed |= dict.fromkeys(operation.outputs, reason)
        named = symbols(*(extent for result in operation.outputs for extent in result.shape))
        self.varying |= {n for n in named if not self.graph.symbols[n][0].is_graph_input()}

    def step(self, operation: Operation) -> None:
        if not any(map(self.is_touched, (*operation.inputs, *operation.outputs))):
            return
        if (axes_map := axis_map(self.graph, operation)) is None:
            for operand in operation.inputs:
                self.require_unmixed(operand)
            if operation.kind == "matmul":
                product = describe(replace(operation, nodes=operation.nodes[:1]))
                raise NotIndependent(
                    f"the DynamicQuantizeLinear before {product} {_BY_TENSOR}; with the option "
                    '"precision": "int8" each row has a scale of its own'
                )
            unknown = f"is not known to keep {self.noun} apart"
            cause = _KNOWN_CAUSES.get(operation.nodes[-1].op_type, unknown)
            raise NotIndependent(f"{describe(operation)} {cause}")
        self.propagate(axes_map, operation)

    def propagate(self, axes_map: AxisMap, operation: Operation) -> None:
        tracked = self.common_axis(axes_map, operation)
        for result in axes_map.results:
            stride = self._stride_along(result, tracked)
            found = (
                None if stride is None else strides.split(result.value.layout, self.axis, stride)
            )
            if found and not self.varying & symbols(found[0], found[1].size):
                self.strides[result.value.root] = found[0]
        for value in operation.outputs:
            if value not in self.strides and (tracked or self.is_touched(value)):
                self.mixed[value] = self._mixing(operation)

    def common_axis(self, axes_map: AxisMap, operation: Operation) -> TrackedAxis | None:
        """The one axis that all operands carry it along, or do not vary along."""
        for operand in axes_map.operands:
            self.require_unmixed(operand.value)
        found = [
            (operand, self.stride_in(operand.value, operation)) for operand in axes_map.operands
        ]
        candidates = {
            self._axis_at(operand, stride) for operand, stride in found if stride is not None
        }
        if None in candidates or len(candidates) > 1:
            raise NotIndependent(self._mixing(operation))
        tracked = candidates.pop() if candidates else self._likely_axis(axes_map.results[0])
        for operand, stride in found:
            if stride is None and not self.is_invariant(operand, tracked):
                raise NotIndependent(
                    f"{describe(operation)} depends on the number or order of {self.noun}"
                )
        return tracked

    def require_unmixed(self, value: Value) -> None:
        if reason := self.mixed.get(value.root):
            raise NotIndependent(reason)

    def stride_in(self, value: Value, reader: Operation | None) -> Extent | None:
        """The axis's stride in a view; None if its root does not carry the axis."""
        if (root_stride := self.strides.get(value.root)) is None:
            return None
        if (
            stride := strides.carried(value.layout, self.axis, root_stride, value.root.size)
        ) is None:
            who = describe(reader) if reader else "an output"
            raise NotIndependent(
                f"{who} takes only some of {self.noun}, or takes them in another order"
            )
        return stride

    def is_touched(self, value: Value) -> bool:
        root = value.root
        if root in self.strides or root in self.mixed:
            return True
        return bool(self.varying & (strides.mentions(addresses(value)) | contents(value)))

    def is_invariant(self, operand: Labelled, tracked: TrackedAxis | None) -> bool:
        """Whether an operand that does not carry the axis is the same, however long that is."""
        value, stride = operand.value, self._stride_along(operand, tracked)
        if value.root in self.strides:  # `stride_in` has let it pass
            return True
        layout = addresses(value)
        if stride is not None:
            found = strides.split(layout, self.axis, stride)
            if found is None or symbols(found[0]) or (found[0] != 0 and not self.may_count):
                return False
            layout = found[1]
        elif (
            tracked
            and dict(zip(operand.labels, operand.shape, strict=True)).get(tracked.label, 1) != 1
        ):
            return False  # a longer table, of which each position reads its own part
        return not self.varying & (strides.mentions(layout) | contents(value))

    def _axis_at(self, tensor: Labelled, stride: Extent) -> TrackedAxis | None:
        for number, (extent, label) in enumerate(zip(tensor.shape, tensor.labels, strict=True)):
            steps = exact_div(stride, strides.dense_stride(tensor.shape, number))
            if steps is not None and exact_div(extent, self.axis * steps) is not None:
                return None if label is None else TrackedAxis(label, steps)
        return None

    def _likely_axis(self, result: Labelled) -> TrackedAxis | None:
        """Where no operand carries the axis, any stride will do along which none of them varies."""
        likely = strides.likely_strides(result.value.shape, self.axis, outermost=self.outermost)
        return next(filter(None, (self._axis_at(result, stride) for stride in likely)), None)

    def _stride_along(self, tensor: Labelled, tracked: TrackedAxis | None) -> Extent | None:
        if tracked is None or tracked.label not in tensor.labels:
            return None
        number = tensor.labels.index(tracked.label)
        if exact_div(tensor.shape[number], self.axis * tracked.steps) is None:
            return None
        return tracked.steps * strides.dense_stride(tensor.shape, number)

    def _mixing(self, operation: Operation) -> str:
        return f"{describe(operation)} mixes values across {self.noun}"


def describe(operation: Operation) -> str:
    """By the node of the upload that it comes from."""
    node = (uploaded(operation.nodes) or operation.nodes)[-1]
    return f"{node.op_type} '{node.name or node.op_type}'"


def spelled(guard: Guard) -> str:
    """The condition in brackets, to end a sentence with; nothing if it is too involved to read."""
    plain = all(atom.kind == "symbol" for atom in atoms_in(guard.left, guard.right))
    return f" ({guard})" if plain else ""


def addresses(value: Value) -> Layout:
    """A ramp's elements are its addresses, so one test of a layout serves ramps and tables."""
    return (value.root.ramp and ramps.ramp_of(value)) or value.layout


def contents(value: Value) -> set[str]:
    """The symbols that its elements are computed from, where its layout does not show them."""
    root = value.root
    if root.symbolic:
        return symbols(*(value if value.is_known else root).array().flat)
    return strides.mentions(root.ramp) if root.ramp and not ramps.ramp_of(value) else set()
