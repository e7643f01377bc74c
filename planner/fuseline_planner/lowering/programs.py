"""Completes a kernel's program for its place in the model, and writes its node."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from fuseline_kernels import operator
from fuseline_kernels.extents import Symbolic, symbol_name, symbols
from fuseline_kernels.program import Program
from fuseline_kernels.tensors import Array, Tensor
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.lowering.writer import Writer, declared_shape, describe

# ORT runs a node on the host if it reads a value that was computed from shapes, unless another of
# its inputs is on the card, or is a constant of more than this many elements.
_SMALL_CONSTANT = 100
_PROGRAM = "fuseline.program"


def program_of(node: ir.Node) -> Program | None:
    """Of a node that `Operators` wrote."""
    program: Program | None = node.meta.get(_PROGRAM)
    return program


def _extents(part: object) -> Iterator[Symbolic]:
    if isinstance(part, Symbolic):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from _extents(item)
    elif is_dataclass(part):
        for each in fields(part):
            yield from _extents(getattr(part, each.name))


def guarded(
    graph: SemanticGraph, program: Program, checked: Sequence[ir.Value] = ()
) -> tuple[Program, list[ir.Value]]:
    """The program with the graph's assumptions, and the values that it must see the shapes of.

    Every kernel checks the assumptions: its strides rest on them, and ORT may run it first.
    """
    witnesses = list(checked)
    while True:
        tensors = tuple(graph.values[value].tensor for value in witnesses)
        whole = replace(program, witnesses=tensors, guards=program.guards + graph.assumptions)
        bound = {symbol_name(n) for tensor in whole.inputs + tensors for n in tensor.shape}
        missing = symbols(*_extents(whole)) - bound
        if not missing:
            return whole, witnesses
        witnesses.append(graph.symbols[min(missing)][0])


def _may_go_to_the_host(inputs: Sequence[ir.Value]) -> bool:
    makers = [node for value in inputs if (node := value.producer()) is not None]
    constants = (value.const_value for value in inputs if value.const_value is not None)
    held = any(node.op_type == "CudaProgram" for node in makers)
    return bool(makers) and not held and all(each.size <= _SMALL_CONSTANT for each in constants)


@dataclass(frozen=True)
class Operators:
    """Writes the nodes of our own domain."""

    writer: Writer
    graph: SemanticGraph
    written: Callable[[ir.Value], ir.Value]  # a value of the source, as the new graph has it
    _launched: dict[object, list[ir.Value]] = field(default_factory=dict)

    def write(
        self,
        program: Program,
        operands: Sequence[ir.Value],
        label: str,
        checked: Sequence[ir.Value] = (),
    ) -> list[ir.Value]:
        """The node's outputs. It also checks the shapes of `checked`."""
        if program.backend == "cpu":
            return self._write(program, operands, label, checked)
        # Exporters spell out the same mask for each layer, and one launch can make it for all.
        if (work := (program, *operands)) not in self._launched:
            self._launched[work] = self._write(program, operands, label, checked)
        return self._launched[work]

    def _write(
        self,
        program: Program,
        operands: Sequence[ir.Value],
        label: str,
        checked: Sequence[ir.Value],
    ) -> list[ir.Value]:
        program, witnesses = guarded(self.graph, program, checked)
        inputs = [*operands, *map(self.written, witnesses)]
        if program.backend == "cuda" and (not inputs or _may_go_to_the_host(inputs)):
            ballast = Tensor(np.dtype(np.uint8), (_SMALL_CONSTANT + 1,))
            program = replace(program, witnesses=(*program.witnesses, ballast))
            inputs.append(self._ballast)
        outputs = [describe(ir.Value(name=self.writer.name()), t) for t in program.outputs]
        op_type, attributes = operator.encode(program)
        self.writer.node(op_type, inputs, outputs, attributes, operator.DOMAIN, label)
        self.writer.nodes[-1].meta[_PROGRAM] = program
        return outputs

    @cached_property
    def _ballast(self) -> ir.Value:
        return self.writer.constant(np.zeros(_SMALL_CONSTANT + 1, np.uint8))


def lazy_weights(program: Program, pack: Callable[[], Sequence[Array]]) -> list[ir.LazyTensor]:
    """Weights are packed when the first is saved, and freed one by one, to save memory."""
    waiting: dict[int, Array] = {}

    def lazy(slot: int) -> ir.LazyTensor:
        def load() -> ir.TensorProtocol:
            if slot not in waiting:
                waiting.update(enumerate(pack()))
            return ir.tensor(waiting.pop(slot))

        tensor = program.weights[slot]
        return ir.LazyTensor(load, ir.DataType.from_numpy(tensor.dtype), declared_shape(tensor))

    return [lazy(slot) for slot in range(len(program.weights))]
