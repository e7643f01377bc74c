"""Routed, gated experts whose weights the model gathers for each row, and their router."""

from dataclasses import dataclass

from fuseline_kernels.extents import Extent, exact_div, product
from fuseline_kernels.problems.experts import Experts
from fuseline_kernels.tensors import Array
from fuseline_planner.engines.pieces.projections import ACTIVATIONS, column_range
from fuseline_planner.engines.pieces.routing import over_last_axis, router_before
from fuseline_planner.engines.pieces.weight_formats import stored_as
from fuseline_planner.graph.layout import Layout, merged
from fuseline_planner.graph.values import Operation, Value, made_by
from fuseline_planner.partition.claims import Claims, Declined, Engine, Match, require
from fuseline_planner.partition.operands import Operands

EXPORT_ADVICE = (
    "each expert is picked out with NonZero and put back with a Scatter, which can't be fused; "
    'export it with gathered weights, as experts_implementation="batched_mm" does'
)


@dataclass(frozen=True)
class Gathered:
    """Each of `slots` vectors times the matrix of its own expert."""

    operations: tuple[Operation, ...]
    x: Value  # (slots, depth)
    indices: Value
    weights: Value  # (experts, depth, width)

    def array(self, part: Value) -> Array | None:
        """The weights for those columns of the result that `part` holds."""
        width = self.weights.array().shape[2]
        picked = column_range(part, self.x.shape[0], part.shape[-1], width)
        cut = picked and self.weights.view(lambda layout: layout.indexed(2, picked))
        return cut.array() if cut else None


def _gathered(claims: Claims, result: Value) -> Gathered | None:
    matmul = claims.made_by(result.root, "matmul")
    if matmul is None or len(matmul.inputs) != 2 or matmul.attributes.get("alpha", 1) != 1:
        return None
    a, b = matmul.inputs
    for vectors, matrices in ((a, b), (b.swapped(), a.swapped())):
        gather = claims.made_by(matrices.root, "gather")
        if gather is None or vectors.shape[-2] != 1 or gather.attributes["axis"] != 0:
            continue
        table, indices = gather.inputs
        stacked = matrices.reshaped((indices.size, *matrices.shape[-2:]))
        x = vectors.reshaped((indices.size, vectors.shape[-1]))
        if not (table.is_constant and len(table.shape) == 3 and stacked and x):
            continue
        for weights in (table, table.swapped()):
            own = Layout.dense((indices.size, *table.shape[1:]))
            if stacked.layout == (own if weights is table else own.transposed([0, 2, 1])):
                return Gathered((matmul, gather), x, indices, weights)
    return None


def _once(
    claims: Claims, value: Value, outer: Extent, repeats: Extent, inner: Extent
) -> Value | None:
    """The dense tensor that `value` repeats along the middle of (outer, repeats, inner)."""
    wanted = merged([(outer, inner), (repeats, 0), (inner, 1)])
    found = (
        tensor
        for tensor, layout in claims.placements(value)
        if (layout.flat, layout.offset, tensor.size) == (wanted, 0, outer * inner)
    )
    return next(found, None)


def _experts(claims: Claims, total: Operation, outputs: Value, shares: Value) -> Match | None:
    down = _gathered(claims, outputs) if outputs.whole else None
    gating = down and claims.made_by(down.x, "mul")
    if not down or not gating:
        return None
    pairs = ((claims.made_by(a, *ACTIVATIONS), b) for a, b in gating.orders())
    found = next(((activation, b) for activation, b in pairs if activation), None)
    activation, linear = require(found, gating, "the experts' gate has no supported activation")
    parts = (activation.inputs[0], linear)
    reason = "the experts are not gated feed-forward layers with gathered weights and no bias"
    gate, up = (require(_gathered(claims, part), gating, reason) for part in parts)
    same = gate.x.same_elements(up.x) and all(
        other.indices.same_elements(down.indices) for other in (gate, up)
    )
    inward = [require(g.array(p), gating, reason) for g, p in zip((gate, up), parts, strict=True)]
    experts, depth, hidden = inward[0].shape
    width, shape, axes = down.weights.array().shape[2], outputs.shape, total.attributes["axes"]
    chosen = shape[axes[0]]
    summed = len(axes) == 1 and product(shape[axes[0] + 1 :]) == width
    require(same and summed and isinstance(chosen, int), total, reason)
    assert isinstance(chosen, int)
    rows = require(exact_div(down.indices.size, chosen), total, reason)

    top = down.indices.whole
    routed = top and top.kind == "top_k" and top.inputs[0].shape[-1] == experts
    top = require(top if routed else None, total, "no TopK over the experts chooses them")
    operands = Operands(claims, total)
    x = require(_once(claims, gate.x, rows, chosen, depth), total, reason)
    shares = require(_once(claims, shares, rows * chosen, width, 1), total, reason)
    for tensor in (x, shares, down.indices):
        operands.read_dense(tensor)
    operands.write_dense(total.result)
    problem = Experts(
        inputs=operands.inputs,
        outputs=operands.outputs,
        rows=rows,
        depth=depth,
        hidden=hidden,
        width=width,
        experts=experts,
        chosen=chosen,
        activation=ACTIVATIONS[activation.kind],
        weight_format=stored_as(claims.graph, [gate.weights, up.weights, down.weights]),
    )
    weighting = made_by(total.inputs[0], "mul")
    assert weighting is not None
    gathered = dict.fromkeys(gate.operations + up.operations + down.operations)
    operations = [total, weighting, gating, activation, *gathered]
    arrays = {"gate": inward[0], "up": inward[1], "down": down.weights.array()}
    calls = [operands.call(problem, lambda: arrays)]
    fits = top not in claims.owners and over_last_axis(top) and top.outputs[0].shape[-1] == chosen
    if fits and (router := router_before(claims, top, shares)):
        operations, calls = operations + router[0], [router[1], *calls]
    return Match(operations, [total.result], calls)


def _feeds_nonzero(claims: Claims, value: Value, depth: int = 6) -> bool:
    readers = [use.operation for use in claims.graph.uses(value) if use.operation] if depth else []
    return any(
        reader.nodes[0].op_type == "NonZero" or _feeds_nonzero(claims, reader.result, depth - 1)
        for reader in readers
    )


def match(claims: Claims, anchor: Operation) -> Match | None:
    if anchor.kind == "top_k":
        if _feeds_nonzero(claims, anchor.outputs[1]):
            raise Declined(anchor, EXPORT_ADVICE)
        return None
    weighting = claims.made_by(anchor.inputs[0], "mul")
    found = (_experts(claims, anchor, *pair) for pair in (weighting.orders() if weighting else ()))
    return next(filter(None, found), None)


ENGINE = Engine(frozenset({"sum_over", "top_k"}), match)
