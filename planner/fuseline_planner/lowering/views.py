"""Says how a card gets the tensors that no partition computes: constants, views and recipes."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from fuseline_kernels.extents import never_negative
from fuseline_kernels.problems.elementwise import Elementwise
from fuseline_kernels.tensors import Array, Tensor
from fuseline_planner.graph.capture import RULES
from fuseline_planner.graph.rules.site import SMALL, Site, known
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.graph.symbols import Constraints, Symbols, Unreadable
from fuseline_planner.graph.values import Derived, Operation, Value
from fuseline_planner.lowering.formats import in_order_of
from fuseline_planner.lowering.writer import declared_shape
from fuseline_planner.partition.claims import Claims, Declined
from fuseline_planner.partition.formulas import Formula, is_expressible, tables_of
from fuseline_planner.partition.operands import Operands
from fuseline_planner.partition.partitioner import fused_outputs

Wanted: TypeAlias = ir.Value | Derived

_RECIPE_OPSET = 18  # recipes use only operators that mean the same in every opset


class Views:
    def __init__(self, graph: SemanticGraph, stored: Collection[ir.Value]) -> None:
        """`stored` are the tensors that are made in another way, even if they are views."""
        self._graph = graph
        self._claims = Claims(graph, "cuda", written={*stored, *fused_outputs(graph)})
        self._recipes: dict[Derived, Value | None] = {}
        self._operations: set[Operation] = set()  # of the recipes

    def value(self, key: Wanted) -> Value | None:
        """The value for the key, or None if it is not a constant, a view or a recipe."""
        if isinstance(key, Derived):
            if key not in self._recipes:
                self._recipes[key] = self._read(key)
            return self._recipes[key]
        value = self._graph.values[key]
        is_ours = value.ranked and (value.base or value.ramp or value.load)
        return value if is_ours and key not in self._claims.written else None

    def constant(self, key: Wanted, wanted: Tensor) -> ir.TensorProtocol | None:
        """The constant in the wanted form; None for a weight already in it, or a big broadcast."""
        value = self._turned(key, wanted)
        if not (value and value.is_constant and isinstance(value.size, int)):
            return None
        is_weight = isinstance(key, ir.Value) and key.producer() is None
        grows = value.size > SMALL and not never_negative(value.root.size - value.size)
        if grows or (is_weight and wanted == value.tensor):
            return None

        def load() -> ir.TensorProtocol:
            return ir.tensor(np.array(value.array(), wanted.dtype, order="C"))

        return ir.LazyTensor(load, ir.DataType.from_numpy(wanted.dtype), declared_shape(wanted))

    def formula(self, key: Wanted, wanted: Tensor) -> tuple[Elementwise, list[Wanted]] | None:
        """The problem that makes it in the wanted form, and that problem's inputs."""
        value = self._turned(key, wanted)
        if value is None or (value.load and value.is_constant):  # a weight is in memory as it is
            return None
        anchor = Operation("copy", (value,), (), (), 0)
        operands = Operands(self._claims, anchor)
        with suppress(Declined):
            problem = Formula(anchor, value, self._computed(value)).problem(operands)
            sources = [operands.tensor(slot).source for slot in range(len(problem.inputs))]
            if key not in sources:
                return replace(problem, outputs=(wanted,)), [x for x in sources if x is not None]
        return None

    def _turned(self, key: Wanted, wanted: Tensor) -> Value | None:
        value = self.value(key)
        if value and wanted.channels_last:
            return value.view(lambda layout: in_order_of(layout, wanted))
        return value

    def _computed(self, value: Value) -> set[Operation]:
        """The operations of recipes that lead to the value, but for those behind a table."""
        operation = value.root.producer
        if operation is None or operation not in self._operations:
            return set()
        operands = (x for x in operation.inputs if x not in tables_of(operation))
        return {operation}.union(*map(self._computed, operands))

    def _read(self, recipe: Derived) -> Value | None:
        """As capture would read a node of that kind."""
        inputs = [self._operand(operand) for operand in recipe.inputs]
        if not all(value and value.ranked for value in inputs):
            return None
        node = ir.node(recipe.op_type, [], recipe.attributes)
        site = Site(node, 0, _RECIPE_OPSET, inputs, Symbols(Constraints()), {})
        try:
            result = RULES[recipe.op_type](site)
        except Unreadable:
            return None
        assert isinstance(result, Value)
        if result.source is not None:  # it is one of its own operands
            return result
        if (operation := result.producer) is not None:
            if not is_expressible(operation):
                return None
            self._operations.add(operation)
        result.source = recipe
        return result

    def _operand(self, operand: Wanted | Array) -> Value | None:
        if isinstance(operand, ir.Value):
            return self._graph.values[operand]
        return (
            self.value(operand) if isinstance(operand, Derived) else known(operand, operand.dtype)
        )
