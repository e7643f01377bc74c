"""Finds where a model looks into a table of its own, at places that a request decides."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx

from fuseline_kernels.operator import DOMAIN

_CONVERSIONS = {"Cast", "DequantizeLinear", "Identity"}
_MOVES = {"Concat", "Flatten", "Gather", "GatherElements", "Reshape", "Slice", "Squeeze"}
_MOVES |= {"Transpose", "Unsqueeze", *_CONVERSIONS}
_JOINS = {"Add", "Expand", "Mul", "Sub", "Where"}
# Indices that take more than these to compute are not worth computing twice.
_CHEAP = {"ConstantOfShape", "CumSum", "Equal", "Not", "Range", "Shape", *_MOVES, *_JOINS}


@dataclass(frozen=True)
class Lookup:
    probe: str  # the output that holds a Gather's indices, or a Slice's ends
    rows: tuple[int, ...]  # of the table, for all indices or for each end
    clamps: bool  # it is a Slice, which past the end gives too few rows, and no error of its own
    inputs: tuple[str, ...]  # those that decide where it looks
    by_position: bool  # they do so by their length, and not by their values


def find_lookups(path: Path) -> tuple[list[Lookup], bytes]:
    """Also returns a model that computes their probes, and holds no weights."""
    model = onnx.load(path, load_external_data=False)
    graph = _Graph(model.graph)
    lookups: list[Lookup] = []
    needed: set[str] = set()
    probes = []
    for node in model.graph.node:
        rows = graph.rows_read_by(node)
        clamps = node.op_type == "Slice"
        if not rows or (clamps and not graph.meets_the_request(node.output[0])):
            continue
        place = node.input[2 if clamps else 1]
        steps = graph.behind(place)
        if not (steps & graph.inputs.keys() and all(map(graph.is_cheap, steps))):
            continue
        # What follows from another look-up fails with it, and would fail the probes too.
        del graph.makers[node.output[0]]
        valued = graph.behind(place, through_shapes=False)
        counted = any(graph.makers[n].op_type == "CumSum" for n in valued & graph.makers.keys())
        by_value = [name for name in graph.inputs if name in valued]
        if clamps and by_value:
            continue
        inputs = tuple(by_value or (name for name in graph.inputs if name in steps))
        probe = f"{DOMAIN}/probe/{len(lookups)}"
        lookups.append(Lookup(probe, rows, clamps, inputs, counted or not by_value))
        probes.append(onnx.helper.make_node("Identity", [place], [probe]))
        needed |= steps
    part = onnx.helper.make_graph(
        [*(node for node in model.graph.node if needed.intersection(node.output)), *probes],
        "probes",
        [port for name, port in graph.inputs.items() if name in needed],
        [onnx.ValueInfoProto(name=lookup.probe) for lookup in lookups],
        [tensor for name, tensor in graph.constants.items() if name in needed],
    )
    opsets = [opset for opset in model.opset_import if not opset.domain]
    probing = onnx.helper.make_model(part, opset_imports=opsets, ir_version=model.ir_version)
    return lookups, probing.SerializeToString()


class _Graph:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.inputs = {port.name: port for port in graph.input}
        self.constants = {t.name: t for t in graph.initializer if t.name not in self.inputs}
        self.makers = {name: node for node in graph.node for name in node.output if name}
        self.readers: defaultdict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self.readers[name].append(node)

    def rows_read_by(self, node: onnx.NodeProto) -> tuple[int, ...]:
        """A table's extent along each axis that the node picks from; none if it reads no table."""
        if node.domain or node.op_type not in ("Gather", "Slice"):
            return ()
        table = node.input[0]
        while table in self.makers and self.makers[table].op_type in _CONVERSIONS:
            table = self.makers[table].input[0]
        if table not in self.constants:
            return ()
        if node.op_type == "Gather":
            axes = [attribute.i for attribute in node.attribute] or [0]
        elif len(node.input) > 3 and self._is_inline(node.input[3]):
            axes = onnx.numpy_helper.to_array(self.constants[node.input[3]]).tolist()
        else:
            axes = [0] if len(node.input) == 3 else []
        return tuple(self.constants[table].dims[axis] for axis in axes)

    def behind(self, name: str, *, through_shapes: bool = True) -> set[str]:
        """The value, and all that it is computed from."""
        found, pending = set(), [name]
        while pending:
            if (name := pending.pop()) and name not in found:
                found.add(name)
                maker = self.makers.get(name)
                if maker and (through_shapes or maker.op_type != "Shape"):
                    pending.extend(maker.input)
        return found

    def is_cheap(self, name: str) -> bool:
        if maker := self.makers.get(name):
            return not maker.domain and maker.op_type in _CHEAP
        return name in self.inputs or self._is_inline(name)

    def meets_the_request(self, name: str) -> bool:
        """Whether the value is lined up with another that varies, which too few rows can't be."""
        return any(
            sum(operand not in self.constants for operand in set(node.input)) > 1
            for node in self._consumers(name)
            if node.op_type in _JOINS or node.domain == DOMAIN
        )

    def _consumers(self, name: str) -> Iterator[onnx.NodeProto]:
        """The nodes that read it, past those that only move its elements."""
        seen, pending = {name}, [name]
        while pending:
            for node in self.readers[pending.pop()]:
                if node.op_type not in _MOVES:
                    yield node
                elif node.output[0] not in seen:
                    seen.add(node.output[0])
                    pending.append(node.output[0])

    def _is_inline(self, name: str) -> bool:
        tensor = self.constants.get(name)
        return tensor is not None and tensor.data_location != tensor.EXTERNAL
