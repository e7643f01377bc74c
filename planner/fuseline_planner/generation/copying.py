"""Copies the part of a graph that some values need into a new one, with replacements."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from fuseline_kernels.extents import Extent, substitute, symbols
from fuseline_planner.graph.rules.opaque import reads
from fuseline_planner.graph.rules.site import is_small, known
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.graph.values import FLOATS, Derived
from fuseline_planner.lowering.arithmetic import Arithmetic
from fuseline_planner.lowering.lower import Task, run_task
from fuseline_planner.lowering.views import Wanted
from fuseline_planner.lowering.writer import Writer


def is_size(graph: SemanticGraph, wanted: Wanted) -> bool:
    """Whether it is a few integers that follow from the shapes of the inputs."""
    value = graph.values[wanted] if isinstance(wanted, ir.Value) else None
    if not (value and value.dtype not in FLOATS and value.ranked and is_small(value)):
        return False
    named = symbols(*value.array().flat) if value.root.symbolic else ()
    return all(graph.symbols[name][0].is_graph_input() for name in named)


def operands(wanted: Wanted) -> Sequence[Wanted]:
    if isinstance(wanted, Derived):
        return [each for each in wanted.inputs if isinstance(each, ir.Value | Derived)]
    node = wanted.producer()
    return reads(node) if node else ()


class Copier:
    """Sizes are computed from the inputs' shapes, so no tensor is copied for its shape alone.

    A subclass replaces values in `write`. `sizes` replaces symbols.
    """

    def __init__(
        self, graph: SemanticGraph, writer: Writer, sizes: Mapping[str, Extent] | None = None
    ) -> None:
        self.graph, self.writer, self.sizes = graph, writer, sizes or {}
        self.inputs: list[ir.Value] = []
        self.written: dict[Wanted, ir.Value] = {}
        self._arithmetic = Arithmetic(writer, self.witness)

    def copy(self, wanted: Wanted) -> ir.Value:
        run_task(self.need(wanted))
        return self.written[wanted]

    def witness(self, name: str) -> tuple[ir.Value, int]:
        value, axis = self.graph.symbols[name]
        return self.copy(value), axis

    def need(self, wanted: Wanted) -> Task:
        if wanted not in self.written:
            yield self.write(wanted)

    def write(self, wanted: Wanted) -> Task:
        if isinstance(wanted, Derived):
            yield from map(self.need, operands(wanted))
            given = (
                self.writer.constant(x) if isinstance(x, np.ndarray) else self.written[x]
                for x in wanted.inputs
            )
            self.written[wanted] = self.writer.apply(wanted.op_type, *given, **wanted.attributes)
        elif wanted.const_value is not None and wanted.producer() is None:
            self.written[wanted] = self.writer.constant(wanted.const_value)
        elif (node := wanted.producer()) is None:
            self.written[wanted] = ir.Value(name=wanted.name, type=wanted.type, shape=wanted.shape)
            self.inputs.append(self.written[wanted])
        elif is_size(self.graph, wanted):
            value = self.graph.values[wanted]
            resized = np.frompyfunc(lambda extent: substitute(extent, self.sizes), 1, 1)
            value = known(resized(value.array()), value.dtype) if value.root.symbolic else value
            self.written[wanted] = self._arithmetic.tensor(value, None)
        else:
            yield from map(self.need, reads(node))
            self.write_node(node, self.operands_of(node))

    def operands_of(self, node: ir.Node) -> Iterator[ir.Value | None]:
        return (value and self.written[value] for value in node.inputs)

    def write_node(self, node: ir.Node, inputs: Iterable[ir.Value | None]) -> None:
        """It keeps its name, by which the plan's decisions are found again."""
        outputs = [ir.Value(name=own.name and self.writer.name()) for own in node.outputs]
        inputs, attributes = list(inputs), node.attributes.values()
        self.writer.nodes.append(
            ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=node.name)
        )
        self.written.update(zip(node.outputs, outputs, strict=True))

    def model(self, outputs: Sequence[ir.Value], opsets: Mapping[str, int] = {}) -> ir.Model:
        source, writer = self.graph.model, self.writer
        graph = ir.Graph(
            self.inputs,
            outputs,
            nodes=writer.nodes,
            initializers=writer.initializers,
            opset_imports={**source.opset_imports, **opsets},
            name=source.graph.name,
        )
        return ir.Model(graph, ir_version=source.ir_version)
