"""Joins the CPU kernels that follow one another into one node, which launches them in turn.

ONNX Runtime spends some microseconds on each node, on one thread. In a step of a small decoder
that is a fifth of the time. A run can be stopped only between nodes, so /infer is not joined.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from fuseline_kernels import operator
from fuseline_kernels.extents import Extent, product
from fuseline_kernels.program import Argument, Bucket, Launch, Pointer, Program
from fuseline_kernels.tensors import Tensor
from fuseline_planner.graph.rules.opaque import reads
from fuseline_planner.lowering.programs import program_of
from fuseline_planner.lowering.writer import Writer


def join_chains(model: ir.Model) -> None:
    """In place, in a model that `lower` has just written."""
    chain: list[ir.Node] = []
    made: dict[ir.Value, Tensor] = {}  # by the chain
    order: list[ir.Node] = []

    def end_chain() -> None:
        order.extend([_joined(chain)] if len(chain) > 1 else chain)
        chain.clear()
        made.clear()

    nodes = list(model.graph)
    for node in nodes:
        program = program_of(node)
        if program and program.backend == "cpu" and len(program.buckets) == 1:
            # Within a chain no shape is checked, so the two sides must state the same one.
            if any(made.get(value, tensor) != tensor for value, tensor in _operands(node)):
                end_chain()
            chain.append(node)
            made.update(zip(node.outputs, program.outputs, strict=True))
            continue
        if not made.keys().isdisjoint(reads(node)):
            end_chain()
        order.append(node)
    end_chain()
    model.graph.remove(nodes)
    model.graph.extend(order)


def _program(node: ir.Node) -> Program:
    program = program_of(node)
    assert program is not None
    return program


def _operands(node: ir.Node) -> list[tuple[ir.Value, Tensor]]:
    program = _program(node)
    tensors = (*program.inputs, *program.weights, *program.witnesses)
    return list(zip(filter(None, node.inputs), tensors, strict=True))


class _Workspace:
    """Buffers that are used again by whatever next needs the same size."""

    def __init__(self) -> None:
        self.sizes: list[Extent] = []
        self._free = defaultdict[Extent, list[int]](list)

    def take(self, size: Extent) -> Pointer:
        if self._free[size]:
            return Pointer("workspace", self._free[size].pop())
        self.sizes.append(size)
        return Pointer("workspace", len(self.sizes) - 1)

    def give_back(self, buffer: Pointer) -> None:
        self._free[self.sizes[buffer.slot]].append(buffer.slot)


def _joined(chain: Sequence[ir.Node]) -> ir.Node:
    """What only the chain reads becomes workspace."""
    members, workspace = set(chain), _Workspace()
    last_reader = {value: node for node in chain for value in (*node.outputs, *node.inputs)}
    inputs: dict[tuple[ir.Value, Tensor], Pointer] = {}
    outputs: dict[ir.Value, Tensor] = {}
    places: dict[ir.Value, Pointer] = {}
    launches: list[Launch] = []
    for node in chain:
        program = _program(node)
        (bucket,) = program.buckets
        given = [
            places.get(value) or inputs.setdefault((value, tensor), Pointer("input", len(inputs)))
            for value, tensor in _operands(node)
        ]
        for value, tensor in zip(node.outputs, program.outputs, strict=True):
            if value.is_graph_output() or not members.issuperset(value.consumers()):
                places[value], outputs[value] = Pointer("output", len(outputs)), tensor
            else:
                places[value] = workspace.take(product(tensor.shape) * tensor.dtype.itemsize)
        spaces = {
            "input": given,
            "weight": given[len(program.inputs) :],
            "output": [places[value] for value in node.outputs],
            "workspace": [workspace.take(size) for size in bucket.workspace],
        }
        launches += (_moved(launch, spaces) for launch in bucket.launches)
        ended = (places.pop(value) for value in list(places) if last_reader[value] is node)
        for buffer in (*spaces["workspace"], *ended):
            if buffer.space == "workspace":
                workspace.give_back(buffer)

    whole = Program(
        backend="cpu",
        inputs=tuple(tensor for _, tensor in inputs),
        outputs=tuple(outputs.values()),
        buckets=(Bucket(tuple(launches), tuple(workspace.sizes)),),
        guards=tuple(dict.fromkeys(guard for node in chain for guard in _program(node).guards)),
    )
    return _in_place_of(chain, whole, [value for value, _ in inputs], list(outputs))


def _moved(launch: Launch, spaces: dict[str, list[Pointer]]) -> Launch:
    def moved(argument: Argument) -> Argument:
        if not isinstance(argument, Pointer):
            return argument
        return replace(spaces[argument.space][argument.slot], offset=argument.offset)

    return replace(launch, arguments=tuple(map(moved, launch.arguments)))


def _in_place_of(
    chain: Sequence[ir.Node],
    program: Program,
    inputs: Sequence[ir.Value],
    results: Sequence[ir.Value],
) -> ir.Node:
    """The node's description lists its kernels."""
    outputs = [ir.Value(name=value.name, type=value.type, shape=value.shape) for value in results]
    op_type, attributes = operator.encode(program)
    writer = Writer((), prefix=f"{chain[0].name}/")
    writer.node(op_type, inputs, outputs, attributes, operator.DOMAIN, "chain")
    ir.convenience.replace_all_uses_with(results, outputs, replace_graph_outputs=True)
    (node,) = writer.nodes
    node.doc_string = " ".join((member.name or "").rpartition("/")[2] for member in chain)
    return node
