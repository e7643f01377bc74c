"""Replaces the operations that spell something with one that names it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from fuseline_planner.graph.semantic import Lookalike, SemanticGraph
from fuseline_planner.graph.values import Operation, Value


@dataclass(frozen=True)
class Spelling:
    kind: str
    inputs: tuple[Value, ...]
    parts: Sequence[Operation]  # in any order; the latest makes the result
    attributes: dict[str, Any] = field(default_factory=dict)


Reader: TypeAlias = Callable[[SemanticGraph, Operation], Spelling | Lookalike | None]


def raised(graph: SemanticGraph, read: Reader) -> SemanticGraph:
    """Consumes `graph`. A spelling whose intermediates are needed elsewhere stays as it is."""
    lookalikes = list(graph.lookalikes)
    found: list[Operation] = []
    taken: set[Operation] = set()
    for operation in graph.operations:
        spelling = read(graph, operation)
        if isinstance(spelling, Lookalike):
            lookalikes.append(spelling)
        if not isinstance(spelling, Spelling):
            continue
        parts = sorted(set(spelling.parts), key=lambda part: part.index)
        last = parts[-1]
        if not taken.isdisjoint(parts):
            continue
        if leaks := [value for value in graph.escaping(parts) if value is not last.result]:
            if spelling.kind == "norm" and leaks[0].producer:
                reason = f"the result of {leaks[0].producer.name} is needed outside the norm"
                lookalikes.append(Lookalike("norm", last, reason))
            continue
        taken.update(parts)
        nodes = tuple(node for part in parts for node in part.nodes)
        found.append(
            Operation(
                spelling.kind, spelling.inputs, last.outputs, nodes, last.index, spelling.attributes
            )
        )
    for operation in found:
        operation.result.producer = operation
    return replace(graph, lookalikes=tuple(lookalikes)) if found or lookalikes else graph
