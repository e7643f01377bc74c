"""Collects a model's bounds from its semantic graph."""

from collections.abc import Iterator

import onnx_ir as ir

from fuseline_kernels.extents import Extent, Guard, sides, symbol, symbols, terms
from fuseline_planner.bounds.ranges import size_rules
from fuseline_planner.bounds.tables import gathers, index_bounds, length_bounds, reach
from fuseline_planner.contract.bounds import Bounds, InputAxis
from fuseline_planner.graph.semantic import SemanticGraph

_MOST_DEPTH = 24  # of one guard; JSON parsers refuse what nests much deeper
_LARGEST_NUMBER = 1 << 53  # in one guard, which is evaluated in 64 bits


def find_bounds(graph: SemanticGraph) -> Bounds:
    inputs = [value for value in graph.model.graph.inputs if value.shape is not None]
    axes = {
        name: InputAxis(value.name or "", axis)
        for name, (value, axis) in graph.symbols.items()
        if value.is_graph_input()
    }
    # The source model fails where extents that it lines up differ. It mostly runs past an assumed
    # limit, as a Slice that clamps does, so limits count only where an operator enforces them.
    required = [guard for guard in graph.assumptions if guard.relation == "=="]
    for axis, extent in _dependent_axes(graph, inputs):
        axes[name := f"{axis.input}[{axis.axis}]"] = axis
        required.append(Guard(symbol(name), "==", extent))
    required += _enforced(graph)

    def usable(guards: list[Guard]) -> list[Guard]:
        return [
            guard
            for guard in dict.fromkeys(map(_without_minus_signs, guards))
            if (names := symbols(guard.left, guard.right))
            and names <= axes.keys()
            and _is_tractable(guard)
        ]

    return Bounds(
        axis_names={value.name or "": _axis_names(value) for value in inputs},
        symbols=axes,
        required=size_rules(usable(required)),
        assumed=size_rules(usable([g for g in graph.assumptions if g.relation == "<="])),
        indices=tuple(dict.fromkeys(index_bounds(graph))),
        lengths=tuple(length_bounds(graph)),
    )


def _axis_names(value: ir.Value) -> tuple[str | None, ...]:
    names = (None if isinstance(extent, int) else extent.value for extent in value.shape or ())
    return tuple(None if name in ("", "?") else name for name in names)


def _dependent_axes(
    graph: SemanticGraph, inputs: list[ir.Value]
) -> Iterator[tuple[InputAxis, Extent]]:
    """The axes that capture found to follow from others, as a mask's length does."""
    named = set(graph.symbols)
    for value in inputs:
        tensor, names = graph.tensor(value), _axis_names(value)
        for axis, extent in enumerate(tensor.shape if tensor and value.shape else ()):
            declared = value.shape[axis] if value.shape else 0
            name = names[axis] or f"{value.name}[{axis}]"
            if name not in named and not (isinstance(declared, int) and declared >= 0):
                named.add(name)
                yield InputAxis(value.name or "", axis), extent


def _enforced(graph: SemanticGraph) -> Iterator[Guard]:
    """What ORT checks of a convolution's extents, and of positions picked from a request."""
    for operation in graph.operations:
        if operation.kind == "convolution":
            x, weight = operation.inputs[:2]
            pads, dilations = operation.attributes["pads"], operation.attributes["dilations"]
            for axis, dilation in enumerate(dilations):
                padding = sum(pads[axis :: len(dilations)])
                least = (weight.shape[2 + axis] - 1) * dilation + 1 - padding
                if isinstance(least, int) and least > 1:
                    yield Guard(least, "<=", x.shape[2 + axis])
    for data, extent, indices in gathers(graph):
        if data.root.from_data and (needed := reach(indices)):
            yield Guard(needed, "<=", extent)


def _without_minus_signs(guard: Guard) -> Guard:
    left, right = sides(guard.left - guard.right)
    return Guard(left, guard.relation, right)


def _is_tractable(guard: Guard) -> bool:
    level = {guard.left, guard.right}
    for _ in range(_MOST_DEPTH):
        parts = [part for extent in level for part in terms(extent)]
        if any(abs(factor) > _LARGEST_NUMBER for _, factor in parts):
            return False
        level = {operand for atoms, _ in parts for atom in atoms for operand in atom.operands}
    return not level
