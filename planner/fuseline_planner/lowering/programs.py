"""Completes a kernel's program for its place in the model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace

import onnx_ir as ir

from fuseline_kernels.extents import Symbolic, symbol_name, symbols
from fuseline_kernels.program import Program
from fuseline_kernels.tensors import Array
from fuseline_planner.graph.semantic import SemanticGraph


def _extents(part: object) -> Iterator[Symbolic]:
    if isinstance(part, Symbolic):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from _extents(item)
    elif is_dataclass(part):
        for field in fields(part):
            yield from _extents(getattr(part, field.name))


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


def lazy_weights(program: Program, pack: Callable[[], Sequence[Array]]) -> list[ir.LazyTensor]:
    """Packed when the first is saved, and let go of one by one, so that few are in memory."""
    waiting: dict[int, Array] = {}

    def lazy(slot: int) -> ir.LazyTensor:
        def load() -> ir.TensorProtocol:
            if slot not in waiting:
                waiting.update(enumerate(pack()))
            return ir.tensor(waiting.pop(slot))

        tensor = program.weights[slot]
        shape = ir.Shape([n if isinstance(n, int) else str(n) for n in tensor.shape])
        return ir.LazyTensor(load, ir.DataType.from_numpy(tensor.dtype), shape)

    return [lazy(slot) for slot in range(len(program.weights))]
