"""activation(x Wg) * (x Wu), from two weights or from one that is split."""

from fuseline_planner.engines.pieces.projections import ACTIVATIONS, linear_call, projection_behind
from fuseline_planner.graph.values import Operation
from fuseline_planner.partition.claims import Claims, Declined, Engine, Match


def match(claims: Claims, gating: Operation) -> Match | None:
    for activated, linear in gating.orders():
        activation = claims.made_by(activated, *ACTIVATIONS)
        if activation is None:
            continue
        parts = (activation.inputs[0], linear)
        sources = [found for part in parts if (found := projection_behind(claims, part))]
        if len(sources) != 2 or not sources[0].goes_with(sources[1]):
            continue
        gate, up = (source.columns(part) for source, part in zip(sources, parts, strict=True))
        if gate is None or up is None or gate.size != up.size:
            continue
        operations = [*dict.fromkeys(gate.operations + up.operations), activation, gating]
        for value in claims.graph.escaping(operations):
            if value is not gating.result and value.producer:
                raise Declined(value.producer, "its result is needed outside the gated product")
        call = linear_call(claims, [gate, up], [gating.result], ACTIVATIONS[activation.kind])
        return Match(operations, [gating.result], [call])
    return None


ENGINE = Engine(frozenset({"mul"}), match)
