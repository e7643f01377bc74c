"""Projections of one input as one product, or one projection whose result is then split."""

from fuseline_planner.engines.pieces.projections import (
    ACTIVATIONS,
    Projection,
    linear_call,
    projection_if_plain,
)
from fuseline_planner.graph.values import Operation
from fuseline_planner.partition.claims import Claims, Engine, Match


def _member(claims: Claims, product: Operation | None) -> Projection | None:
    """A projection gains more from keeping its activation than from joining a group."""
    found = projection_if_plain(claims, product) if product and product.kind == "matmul" else None
    return None if found is None or any(claims.readers(found.result, *ACTIVATIONS)) else found


def _is_split(claims: Claims, projection: Projection) -> bool:
    views = [use.value for use in claims.graph.uses(projection.result)]
    return not any(view.whole for view in views) and len({v.layout.offset for v in views}) > 1


def match(claims: Claims, product: Operation) -> Match | None:
    first = _member(claims, product)
    if first is None:
        return None
    uses = claims.graph.uses(first.x)
    readers = {reader for reader, view in uses if reader and view.same_elements(first.x)}
    members = (_member(claims, reader) for reader in sorted(readers, key=lambda op: op.index))
    group = [p for p in members if p and p.x.shape == first.x.shape and p.x.same_elements(first.x)]
    if len(group) == 1 and not _is_split(claims, first):
        return None
    results = [projection.result for projection in group]
    operations = [operation for projection in group for operation in projection.operations]
    return Match(operations, results, [linear_call(claims, group, results)])


ENGINE = Engine(frozenset({"matmul"}), match)
