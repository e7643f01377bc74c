"""The semantic graph as text, for `fuseline plan --graph`."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import onnx_ir as ir

from fuseline_kernels.extents import Shape
from fuseline_planner.graph.layout import Axis, Layout
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.graph.values import UNKNOWN, Operation, Value

_LONGEST_ATTRIBUTE = 80  # characters; a tree ensemble keeps its trees in attributes


class PartitionLike(Protocol):
    """What is printed of a partition, whose own class is in a higher layer."""

    @property
    def id(self) -> int: ...

    @property
    def engine(self) -> str: ...

    @property
    def nodes(self) -> Sequence[ir.Node]: ...


def format_graph(graph: SemanticGraph, partitions: Sequence[PartitionLike]) -> str:
    """Inputs, assumptions, each partition with its operations, and outputs."""
    # Names come from the upload, and a line break in one must not start a line of ours.
    return "".join(f"{' '.join(line.splitlines())}\n" for line in _lines(graph, partitions))


def _lines(graph: SemanticGraph, partitions: Sequence[PartitionLike]) -> Iterator[str]:
    printer, model = _Printer(graph), graph.model.graph
    yield "inputs"
    yield from (f"  {printer.root(graph.values[value])}" for value in model.inputs)
    if graph.assumptions:
        yield "assumptions"
        yield from (f"  {guard}" for guard in graph.assumptions)
    owners = {node: part.id for part in partitions for node in part.nodes}
    claimed: dict[int | None, list[Operation]] = {}
    for operation in graph.operations:
        claimed.setdefault(owners.get(operation.nodes[-1]), []).append(operation)
    titles: dict[int | None, str] = {p.id: f"partition {p.id}: {p.engine}" for p in partitions}
    for number, title in (titles | {None: "in no partition"}).items():
        if number in claimed:
            yield title
            for operation in claimed[number]:
                yield from printer.operation(operation)
    yield "outputs"
    yield from (f"  {value.name} = {printer.view(graph.values[value])}" for value in model.outputs)


class _Printer:
    """Results are numbered, as `%3`; inputs and weights keep the model's names."""

    def __init__(self, graph: SemanticGraph) -> None:
        results = (result for operation in graph.operations for result in operation.outputs)
        self._numbers = {result: number for number, result in enumerate(results)}

    def operation(self, operation: Operation) -> Iterator[str]:
        kind, node = operation.kind, operation.nodes[-1]
        if kind == "opaque":
            kind += f" {node.domain}.{node.op_type}" if node.domain else f" {node.op_type}"
        attributes = (
            f" {name}={self._attribute(value)}"
            for name, value in operation.attributes.items()
            if name not in ("operands", "step")  # its inputs by position, and a function
        )
        yield f"  {', '.join(map(self.root, operation.outputs))} = {kind}{''.join(attributes)}"
        yield from (f"      {self.view(operand)}" for operand in operation.inputs)
        sources = (f"{node.op_type} {node.name or ''}".rstrip() for node in operation.nodes)
        yield f"      from {', '.join(sources)}"

    def root(self, value: Value) -> str:
        return f"{self._name(value.root)}: {_tensor(value)}"

    def view(self, value: Value) -> str:
        """Strides and an offset are shown unless the view is all of its root, in order."""
        if value.scalar is not None:
            return f"{value.scalar:g}: {_tensor(value)}"
        layout, text = value.layout, self.root(value)
        if not value.ranked or layout.is_dense(value.root.size):
            return text
        return f"{text} {_strides(layout)}"

    def _name(self, root: Value) -> str:
        if root in self._numbers:
            return f"%{self._numbers[root]}"
        if root.ramp:
            return f"positions({_shape(root.ramp.shape)} {_strides(root.ramp)})"
        name = root.source.name if isinstance(root.source, ir.Value) else None
        if root.load:
            return f"{'sizes' if root.symbolic else 'constant'}({name or ''})"
        return name or "derived"

    def _attribute(self, value: object) -> str:
        if isinstance(value, Value):
            return f"({self.view(value)})"
        text = f"{value:g}" if isinstance(value, float | np.floating) else str(value)
        return text if len(text) <= _LONGEST_ATTRIBUTE else f"{text[:_LONGEST_ATTRIBUTE]}..."


def _tensor(value: Value) -> str:
    dtype = "unknown" if value.dtype == UNKNOWN else value.dtype.name
    return f"{dtype}{_shape(value.shape) if value.ranked else '[...]'}"


def _shape(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _strides(layout: Layout) -> str:
    offset = f" offset {layout.offset}" if layout.offset != 0 else ""
    return f"strides [{', '.join(map(_axis, layout.axes))}]{offset}"


def _axis(axis: Axis) -> str:
    """An axis of several factors shows each as `extent:stride`, the outermost first."""
    if len(axis) > 1:
        return f"({', '.join(f'{extent}:{stride}' for extent, stride in axis)})"
    return str(axis[0].stride if axis else 0)
