"""Tells what each value of a decoder varies with: the token, or its position alone."""

from enum import IntEnum

import onnx_ir as ir

from fuseline_kernels.extents import symbols
from fuseline_planner.generation.copying import is_size, operands
from fuseline_planner.generation.decoder import Decoder
from fuseline_planner.graph.values import Derived
from fuseline_planner.lowering.views import Wanted


class Varies(IntEnum):
    NEVER = 0
    BY_POSITION = 1  # as the mask does, the positions, and the length of the cache
    BY_TOKEN = 2


class Dependence:
    def __init__(self, decoder: Decoder) -> None:
        graph, own_axes = decoder.graph, symbols(*decoder.ids.shape)
        self._found: dict[Wanted, Varies] = {
            value.source: Varies.BY_TOKEN if role in ("ids", "cache") else Varies.BY_POSITION
            for value, role in decoder.roles.items()
            if value.source is not None
        }
        for output in (output for node in graph.model.graph for output in node.outputs):
            if output not in graph.values:
                continue
            if not is_size(graph, output):
                self._found[output] = max(map(self.of, operands(output)), default=Varies.NEVER)
            elif (value := graph.values[output]).root.symbolic:
                counts_past = symbols(*value.array().flat) - own_axes
                self._found[output] = Varies.BY_POSITION if counts_past else Varies.NEVER

    def of(self, wanted: ir.Value | Derived) -> Varies:
        if isinstance(wanted, Derived):
            return max(map(self.of, operands(wanted)), default=Varies.NEVER)
        return self._found.get(wanted, Varies.NEVER)
