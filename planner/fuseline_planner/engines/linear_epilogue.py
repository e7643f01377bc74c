"""A product with constant weights, its bias and its activation."""

from fuseline_planner.engines.pieces.projections import ACTIVATIONS, linear_call, projection_at
from fuseline_planner.graph.values import Operation
from fuseline_planner.partition.claims import Claims, Engine, Match


def match(claims: Claims, product: Operation) -> Match | None:
    projection = projection_at(claims, product)
    if projection is None:
        return None
    total = projection.result
    readers = [operation for operation, _ in claims.readers(total, *ACTIVATIONS)]
    if len(readers) != 1:
        return Match(projection.operations, [total], [linear_call(claims, [projection], [total])])
    activation = readers[0]
    saved = [] if claims.graph.sole_use(total) else [total]
    results = [activation.result, *saved]
    call = linear_call(claims, [projection], results, ACTIVATIONS[activation.kind])
    return Match([*projection.operations, activation], [activation.result], [call])


ENGINE = Engine(frozenset({"matmul"}), match)
