"""Collects a model's bounds from its semantic graph."""

from collections.abc import Iterator

import onnx_ir as ir

from fuseline_kernels.extents import Extent, Guard, sides, symbol, symbols, terms
from fuseline_planner.bounds.ranges import size_rules
from fuseline_planner.bounds.tables import gathers, index_bounds, length_bounds, reach
from fuseline_planner.contract.bounds import Bounds, InputAxis
from fuseline_planner.graph.semantic import SemanticGraph

_MOST_DEPTH = 24  # of one guard; JSON parsers refuse what nests much deeper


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
            and _depth(guard.left - guard.right) <= _MOST_DEPTH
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
    """What ORT checks of a convolution's input, and of positions that are picked from a request."""
    for operation in graph.operations:
        if operation.kind == "convolution":
            x, weight = operation.inputs[:2]
            yield Guard(x.shape[1], "==", weight.shape[1] * operation.attributes["groups"])
            yield from (Guard(1, "<=", extent) for extent in operation.result.shape[2:])
    for data, extent, indices in gathers(graph):
        if data.root.from_data and (needed := reach(indices)):
            yield Guard(needed, "<=", extent)


def _without_minus_signs(guard: Guard) -> Guard:
    left, right = sides(guard.left - guard.right)
    return Guard(left, guard.relation, right)


def _depth(extent: Extent) -> int:
    """How deep its divisions, minima and maxima nest."""
    depth, level = 0, {extent}
    while level := {x for e in level for atoms, _ in terms(e) for a in atoms for x in a.operands}:
        depth += 1
    return depth
