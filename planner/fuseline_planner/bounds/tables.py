"""Finds where a model reads a table at places that a request decides."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from fuseline_kernels.extents import Extent, symbol, symbols
from fuseline_planner.bounds.indices import FUNCTIONS
from fuseline_planner.contract.bounds import (
    Apply,
    Elements,
    IndexBound,
    IndexStep,
    LengthBound,
    ReadInput,
    Strided,
)
from fuseline_planner.graph import ramps
from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.rules.site import is_small, need
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.graph.symbols import Unreadable
from fuseline_planner.graph.values import Operation, Value
from fuseline_planner.rewriting.quantised.patterns import VIEWS

_MOST_STEPS = 64
# These line their operands up, so one with too few rows makes them fail.
_JOINS = {"Add", "And", "Attention", "Div", "Mul", "Or", "RotaryEmbedding", "Sub", "Sum", "Where"}


def gathers(
    graph: SemanticGraph, op_types: Collection[str] = ("Gather",)
) -> Iterator[tuple[Value, Extent, Value]]:
    """For each Gather: what it reads, the extent of that along its axis, and the indices."""
    for node in graph.model.graph:
        if node.op_type in op_types and not node.domain:
            data, indices = (graph.values[value] for value in node.inputs if value)
            axis = node.attributes.get_int("axis") or 0
            if data.ranked and -len(data.shape) <= axis < len(data.shape):
                yield data, data.shape[axis], indices


def reach(indices: Value) -> Extent | None:
    """How many rows the indices need, where the request's sizes alone decide that."""
    ramp = ramps.ramp_of(indices) if indices.ranked and not indices.root.from_data else None
    ends = ramp and ramps.bounds(ramp)
    if not ends:
        return None
    low, high = ends
    return -low if isinstance(high, int) and high < 0 else high + 1


def index_bounds(graph: SemanticGraph) -> Iterator[IndexBound]:
    for table, rows, indices in gathers(graph, ("Gather", "GatherElements")):
        if not indices.root.from_data:
            continue
        program = _Program()
        try:
            program.add(_unshaped(indices))
        except Unreadable:
            continue
        steps = tuple(program.steps)
        read = {step.name for step in steps if isinstance(step, ReadInput)}
        inputs = tuple(v.name for v in graph.model.graph.inputs if v.name and v.name in read)
        sums = any(isinstance(step, Apply) and step.function == "cumsum" for step in steps)
        counts = sums and isinstance(rows, int) and not table.root.from_data
        yield IndexBound(rows=rows, steps=steps, inputs=inputs, counts=counts)


def length_bounds(graph: SemanticGraph) -> Iterator[LengthBound]:
    found = [(rows, needed, False) for rows, needed in _gathered(graph)]
    found += [(rows, needed, True) for rows, needed in _sliced(graph)]
    for rows, needed, clamps in dict.fromkeys(found):
        if inputs := _inputs_sized_by(graph, symbols(needed)):
            yield LengthBound(rows=rows, needed=needed, inputs=inputs, clamps=clamps)


def _gathered(graph: SemanticGraph) -> Iterator[tuple[int, Extent]]:
    for table, rows, indices in gathers(graph):
        if table.root.from_data or not isinstance(rows, int) or not (needed := reach(indices)):
            continue
        # Positions that are cut from a buffer end with it, however long the request is.
        if not (indices.root.is_constant and indices.root.array().max(initial=0) < rows):
            yield rows, needed


def _sliced(graph: SemanticGraph) -> Iterator[tuple[int, Extent]]:
    for node in graph.model.graph:
        if node.op_type != "Slice" or node.domain:
            continue
        table, _, ends, axes, *_ = [*(v and graph.values[v] for v in node.inputs), None, None, None]
        if not (table and table.ranked and ends and is_small(ends)) or table.root.from_data:
            continue
        if axes and not axes.is_constant:
            continue
        cut = axes.array().reshape(-1).tolist() if axes else range(len(table.shape))
        for axis, end in zip(cut, ends.array().reshape(-1).tolist(), strict=False):
            rows = table.shape[axis] if -len(table.shape) <= axis < len(table.shape) else None
            if isinstance(rows, int) and _meets_request(graph, node.outputs[0], symbols(end)):
                yield rows, end


def _meets_request(graph: SemanticGraph, start: ir.Value, sizes: set[str]) -> bool:
    """Whether the value, or one that is made of it, is lined up with a request's own axis."""
    seen, pending = {start}, [start] if sizes else []
    while pending:
        value = pending.pop()
        for node in value.consumers():
            if node.graph is not graph.model.graph or node.op_type == "Shape":
                continue
            others = [graph.values[v] for v in node.inputs if v is not None and v is not value]
            given = [other for other in others if other.root.from_data]
            if node.op_type in _JOINS and any(symbols(*other.shape) & sizes for other in given):
                return True
            if not given:
                pending += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)
    return False


def _inputs_sized_by(graph: SemanticGraph, names: Collection[str]) -> tuple[str, ...]:
    """The first input that has each of these axes; none if one of them is no input's."""
    inputs = graph.model.graph.inputs
    firsts = {next((v for v in inputs if symbol(n) in graph.values[v].shape), None) for n in names}
    return () if None in firsts else tuple(v.name or "" for v in inputs if v in firsts)


def _unshaped(indices: Value) -> Value:
    """The tensor that holds the same numbers, so that they are checked whatever its shape is."""
    while True:
        root, layout = indices.root, indices.layout
        spread = [factor for factor in layout.flat if factor.stride != 0]
        if indices.base and not Layout((tuple(spread),), layout.offset).is_dense(root.size):
            return indices
        producer = root.producer
        if not (producer and producer.kind == "opaque" and _op_type(producer) in VIEWS):
            return root
        indices = producer.inputs[0]


def _op_type(operation: Operation) -> str:
    node = operation.nodes[-1]
    return "" if node.domain else node.op_type


class _Program:
    """The steps that compute a value from the inputs. Raises `Unreadable` if there are none."""

    def __init__(self) -> None:
        self._places: dict[Value, int] = {}
        self._visits = 0
        self.steps: list[IndexStep] = []

    def add(self, value: Value) -> int:
        if value not in self._places:
            self._visits += 1
            if self._visits > _MOST_STEPS:
                raise Unreadable
            step = self._step(value)
            self._places[value] = len(self.steps)
            self.steps.append(step)
        return self._places[value]

    def _step(self, value: Value) -> IndexStep:
        if isinstance(value.source, ir.Value) and value.source.is_graph_input():
            return ReadInput(name=value.source.name or "")
        if value.root.load and value.dtype.kind not in "biu":
            raise Unreadable
        if is_small(value):
            elements = [+e if isinstance(e, bool) else e for e in value.array().ravel().tolist()]
            return Elements(elements=tuple(elements), shape=value.shape)
        if not value.root.from_data and (ramp := ramps.ramp_of(value)):
            return Strided(operand=None, factors=ramp.flat, offset=ramp.offset, shape=value.shape)
        if value.base:
            root, layout = self.add(value.root), value.layout
            return Strided(
                operand=root, factors=layout.flat, offset=layout.offset, shape=value.shape
            )
        if value.dtype.kind not in "biuf":
            raise Unreadable
        return self._applied(need(value.producer), value)

    def _applied(self, operation: Operation, result: Value) -> Apply:
        function, operands = operation.kind, operation.inputs
        axis = operation.attributes.get("axis", 0)
        if function == "opaque" and _op_type(operation) == "Cast":
            function = "cast"
        elif function == "opaque" and _op_type(operation) == "CumSum":
            if any(attribute.value for attribute in operation.nodes[-1].attributes.values()):
                raise Unreadable
            function, operands, axis = "cumsum", operands[:1], int(need(operands[-1].scalar))
        if function not in FUNCTIONS:
            raise Unreadable
        places = tuple(map(self.add, operands))
        return Apply(function=function, operands=places, dtype=result.dtype.name, axis=axis)
