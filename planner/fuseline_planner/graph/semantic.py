"""The semantic graph, and the questions that later stages ask of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import onnx_ir as ir

from fuseline_kernels.extents import Guard
from fuseline_kernels.tensors import DType, Tensor
from fuseline_planner.graph.values import FLOATS, UNKNOWN, Operation, Value


class Use(NamedTuple):
    operation: Operation | None  # None: the value is an output, or it gives a symbol its size
    value: Value  # the view that is read


class Lookalike(NamedTuple):
    """An operation that was nearly read as a norm, an activation or a quantised product."""

    kind: Literal["norm", "activation", "product"]
    operation: Operation
    reason: str


@dataclass(frozen=True, eq=False)
class SemanticGraph:
    model: ir.Model
    values: Mapping[ir.Value, Value]
    symbols: Mapping[str, tuple[ir.Value, int]]  # the axis that gives each symbol its size
    assumptions: tuple[Guard, ...]
    lookalikes: tuple[Lookalike, ...] = ()
    defects: Mapping[ir.Node, str] = field(default_factory=dict)  # where a rule of ours raised

    @cached_property
    def _uses(self) -> Mapping[Value, Sequence[Use]]:
        ends = [*self.model.graph.outputs, *(value for value, _ in self.symbols.values())]
        pending = [Use(None, self.values[value]) for value in ends]
        uses: dict[Value, list[Use]] = defaultdict(list)
        reached: set[Operation] = set()
        while pending:
            use = pending.pop()
            uses[use.value.root].append(use)
            producer = use.value.root.producer
            if producer and producer not in reached:
                reached.add(producer)
                pending.extend(Use(producer, operand) for operand in producer.inputs)
        return dict(uses)

    @cached_property
    def operations(self) -> Sequence[Operation]:
        """Those that the outputs depend on, producers first."""
        producers = {root.producer for root in self._uses if root.producer}
        return sorted(producers, key=lambda operation: operation.index)

    @cached_property
    def names(self) -> frozenset[str]:
        """Of every node and value, in bodies too."""
        nodes = list(self.model.graph.all_nodes())
        values = (
            *self.values,
            *(value for node in nodes for value in (*node.inputs, *node.outputs)),
        )
        return frozenset(item.name or "" for item in (*nodes, *values) if item is not None)

    def uses(self, value: Value) -> Sequence[Use]:
        """Every read of the value's root, through any view. Reading its shape is no use."""
        return self._uses.get(value.root, ())

    def sole_use(self, value: Value) -> tuple[Operation, Value] | None:
        """The one operation that reads the value's root, and the view that it reads."""
        match self.uses(value):
            case [Use(Operation() as operation, view)]:
                return operation, view
        return None

    def escaping(self, operations: Collection[Operation]) -> list[Value]:
        """Their results that something else reads."""
        inside = set(operations)
        return [
            result
            for operation in operations
            for result in operation.outputs
            if any(use.operation not in inside for use in self.uses(result))
        ]

    def tensor(self, value: ir.Value) -> Tensor | None:
        known = self.values.get(value)
        return known.tensor if known and known.ranked and known.dtype != UNKNOWN else None

    def stored_type(self, value: Value) -> DType:
        """Of a constant that a Cast widens, the type that the file has; else the value's own."""
        source = value.root.source
        cast = source.producer() if value.is_constant and isinstance(source, ir.Value) else None
        operand = cast.inputs[0] if cast is not None and cast.op_type == "Cast" else None
        stored = self.values[operand].dtype if operand else value.dtype
        return (
            stored if stored in FLOATS and stored.itemsize < value.dtype.itemsize else value.dtype
        )

    def validate(self) -> None:
        for operation in self.operations:
            assert all(result.producer is operation for result in operation.outputs), operation.name
            for root in (operand.root for operand in operation.inputs):
                if root.producer:
                    assert root.producer.index < operation.index, operation.name
                else:
                    assert root.load or root.ramp or root.source is not None, operation.name
