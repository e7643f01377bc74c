"""Projections of one input as one product, or one projection whose result is then split.

On CUDA the product also applies the rotary embedding of its queries and keys.
"""

from fuseline_planner.engines.pieces import rotation
from fuseline_planner.engines.pieces.projections import (
    ACTIVATIONS,
    Projection,
    linear_call,
    projection_if_plain,
)
from fuseline_planner.graph.values import Operation, Value
from fuseline_planner.partition.claims import Claims, Declined, Engine, Match


def _member(claims: Claims, product: Operation | None) -> Projection | None:
    """A projection gains more from keeping its activation than from joining a group."""
    found = projection_if_plain(claims, product) if product and product.kind == "matmul" else None
    return None if found is None or any(claims.readers(found.result, *ACTIVATIONS)) else found


def _is_split(claims: Claims, projection: Projection) -> bool:
    views = [use.value for use in claims.graph.uses(projection.result)]
    return not any(view.whole for view in views) and len({v.layout.offset for v in views}) > 1


def _follows_from(values: list[Value], group: list[Projection]) -> bool:
    products = {projection.operations[0] for projection in group}
    earliest = min(product.index for product in products)
    pending, seen = list(values), set()
    while pending:
        source = pending.pop().root.producer
        if source and source.index >= earliest and source not in seen:
            seen.add(source)
            pending += source.inputs
    return not products.isdisjoint(seen)


def _rotation(claims: Claims, projection: Projection, group: list[Projection]) -> Operation | None:
    """The rotary embedding that alone reads the result, if the kernel's epilogue can do it."""
    uses = claims.graph.uses(projection.result)
    reader = uses[0].operation if len(uses) == 1 and claims.target == "cuda" else None
    if reader is None or reader.kind not in rotation.KINDS or not claims.is_free(reader):
        return None
    if projection.integers:  # the kernels for integer weights have no such epilogue
        return None
    if _follows_from(list(reader.inputs[1:]), group):  # the tables must be there beforehand
        return None
    try:
        linear_call(claims, [projection], [reader.result], rotations=[reader])
    except Declined:  # it gets a kernel of its own
        return None
    return reader


def match(claims: Claims, product: Operation) -> Match | None:
    first = _member(claims, product)
    if first is None:
        return None
    uses = claims.graph.uses(first.x)
    readers = {reader for reader, view in uses if reader and view.same_elements(first.x)}
    members = (_member(claims, reader) for reader in sorted(readers, key=lambda op: op.index))
    group = [p for p in members if p and p.x.shape == first.x.shape and p.goes_with(first)]
    found = [_rotation(claims, projection, group) for projection in group]
    rotations = [operation for operation in found if operation]
    if len(group) == 1 and not rotations and not _is_split(claims, first):
        return None
    results = [(turn or projection).result for turn, projection in zip(found, group, strict=True)]
    operations = [operation for projection in group for operation in projection.operations]
    call = linear_call(claims, group, results, rotations=rotations)
    return Match([*operations, *rotations], results, [call])


ENGINE = Engine(frozenset({"matmul"}), match)
