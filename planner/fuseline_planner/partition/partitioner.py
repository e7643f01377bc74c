"""Lets each engine in turn claim operations, and orders what they found."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import onnx_ir as ir

from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.graph.values import Operation
from fuseline_planner.partition.boundaries import Boundaries
from fuseline_planner.partition.claims import Claims, Declined, Engine, Match
from fuseline_planner.partition.partitions import NearMiss, Partitioning
from fuseline_planner.rewriting.origins import expansion_of

RESEMBLED: dict[str, str] = {
    "norm": "residual_norm",
    "activation": "linear_epilogue",
    "product": "linear_epilogue",
}


def partition(
    graph: SemanticGraph, engines: Mapping[str, Engine], target: Literal["cpu", "cuda"] = "cpu"
) -> Partitioning:
    """Ensures disjoint partitions that cover every operation and leave the graph acyclic."""
    claims = Claims(graph, target, written=fused_outputs(graph))
    matched_by: dict[Match, str] = {}
    misses = [NearMiss(RESEMBLED[kind], at.name, reason) for kind, at, reason in graph.lookalikes]
    for operation in graph.operations:
        if defect := graph.defects.get(operation.nodes[0]):
            unread = Match([operation], operation.outputs, defect=defect)
            claims.owners[operation], matched_by[unread] = unread, "capture"
    for name, engine in engines.items():
        for anchor in reversed(graph.operations) if engine.backwards else graph.operations:
            if anchor.kind not in engine.anchors or not claims.is_free(anchor):
                continue
            try:
                if match := engine.match(claims, anchor):
                    _claim(claims, match, anchor)
                    matched_by[match] = name
            except Declined as declined:
                misses.append(NearMiss(name, declined.operation.name, str(declined)))
        if target == "cuda":
            _release_needed(claims)

    boundaries = Boundaries(claims)
    partitions = [
        boundaries.partition(number, matched_by.get(match, "portable"), match)
        for number, match in enumerate(_with_portable_runs(_ordered(claims)))
    ]
    return Partitioning(tuple(partitions), tuple(dict.fromkeys(misses)))


def fused_outputs(graph: SemanticGraph) -> set[ir.Value]:
    """No kernel may read past these into an expansion, whose fused node might be put back."""
    expansions = filter(None, map(expansion_of, graph.model.graph))
    return {value for expansion in expansions for value in expansion.outputs if value}


def _claim(claims: Claims, match: Match, anchor: Operation) -> None:
    assert claims.owners.keys().isdisjoint(match.operations), anchor.name
    if _feeds_itself(claims, match):
        raise Declined(anchor, "one of its operands is computed from one of its intermediates")
    claims.written.update(value for call in match.calls for value in call.outputs)
    claims.owners.update(dict.fromkeys(match.operations, match))
    claims.shared.update(match.shared)
    for call in match.calls:
        leaves = (leaf for recipe in call.derived.values() for leaf in recipe.leaves())
        claims.read.update(claims.graph.values[value].root for value in (*call.inputs, *leaves))


def _release_needed(claims: Claims) -> None:
    """Frees the parts of masks that something else reads too, for another engine to claim."""
    for operation in sorted(claims.shared, key=lambda part: -part.index):
        for reader, _ in claims.graph.uses(operation.result):
            owner = claims.owners.get(reader) if reader else None
            if reader not in claims.shared and not (owner and operation in owner.shared):
                claims.shared.discard(operation)


def _producers(operations: Sequence[Operation]) -> Iterator[Operation]:
    roots = (operand.root for operation in operations for operand in operation.inputs)
    return (root.producer for root in roots if root.producer)


def _feeds_itself(claims: Claims, match: Match) -> bool:
    """Whether fusing would make a cycle, through operations or whole partitions outside."""
    inside = set(match.operations)
    intermediates = set(claims.graph.escaping(match.operations)) - set(match.results)
    pending = [use.operation for value in intermediates for use in claims.graph.uses(value)]
    last = max(operation.index for operation in inside)
    seen: set[Operation | None] = {None, *inside}
    while pending:
        operation = pending.pop()
        if operation is None or operation in seen:
            continue
        owner = claims.owners.get(operation)
        group = owner.operations if owner else [operation]
        seen.update(group)
        for result in (r for member in group if member.index < last for r in member.outputs):
            readers = [use.operation for use in claims.graph.uses(result)]
            if not inside.isdisjoint(readers):
                return True
            pending += readers
    return False


def _ordered(claims: Claims) -> Iterator[Match | Operation]:
    """The matches and the operations outside them, each after all that it reads."""
    seen: set[Match | Operation] = set()
    stack: list[tuple[Match | Operation | None, Iterator[Operation]]]
    stack = [(None, iter(claims.graph.operations))]
    while stack:
        operation = next(stack[-1][1], None)
        if operation is None:
            done = stack.pop()[0]
            if done and done not in claims.shared:
                yield done
        elif (item := claims.owners.get(operation, operation)) not in seen:
            seen.add(item)
            stack.append((item, _producers(item.operations if isinstance(item, Match) else [item])))


def _with_portable_runs(items: Iterator[Match | Operation]) -> Iterator[Match]:
    run: list[Operation] = []
    for item in (*items, None):
        if isinstance(item, Operation):
            run.append(item)
            continue
        if run:
            yield Match(run, [result for operation in run for result in operation.outputs])
            run = []
        if item:
            yield item
