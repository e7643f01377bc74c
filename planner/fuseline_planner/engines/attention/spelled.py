"""Attention as two products around a Softmax, read backwards from the second product."""

from dataclasses import dataclass, field, replace

import numpy as np

from fuseline_kernels.extents import Shape, product
from fuseline_planner.engines.attention.block import Block
from fuseline_planner.graph import masks
from fuseline_planner.graph.masks import Visibility
from fuseline_planner.graph.values import FLOATS, Operation, Value, is_quantised, scaled
from fuseline_planner.partition.claims import Claims, Declined, require
from fuseline_planner.partition.operands import in_rows

LONGEST_CHAIN = 12  # operations between the first product and the Softmax
LOWEST = float(np.finfo(np.float32).min)
STEPS = ("matmul", "mul", "div", "add", "sub", "where", "max", "cast", "to_grid")
MISFIT = "its mask or one of its operands does not line up with the scores"


@dataclass(frozen=True)
class Scores:
    """The operations from the product of Q and K to some point before the Softmax."""

    operations: tuple[Operation, ...]
    scale: float
    masks: tuple[Value | Visibility, ...] = field(default=())

    def then(self, operation: Operation, mask: Value | Visibility | None = None) -> "Scores":
        return Scores(
            (*self.operations, operation), self.scale, (*self.masks, *filter(None, [mask]))
        )

    def times(self, operation: Operation, factor: float) -> "Scores":
        scaled_masks = tuple(_times(mask, factor, operation) for mask in self.masks)
        return Scores((*self.operations, operation), self.scale * factor, scaled_masks)

    def clamped(self, operation: Operation) -> "Scores | None":
        """Kept from falling below LOWEST. That number swamps a score, so the mask is clamped."""
        if len(self.masks) > 1:
            return None
        clamped_masks = tuple(_clamped(mask, operation) for mask in self.masks)
        return Scores((*self.operations, operation), self.scale, clamped_masks)


def _clamped(mask: Value | Visibility, at: Operation) -> Value | Visibility:
    if isinstance(mask, Visibility):
        return replace(mask, fill=max(mask.fill, LOWEST))
    bias = mask.root.derive("Max", np.array(LOWEST, mask.dtype))
    return require(mask.rebased(bias) if mask.dtype == np.float32 else None, at, MISFIT)


def _times(mask: Value | Visibility, factor: float, at: Operation) -> Value | Visibility:
    if isinstance(mask, Visibility):
        with np.errstate(all="ignore"):
            return replace(mask, fill=float(np.float32(mask.fill) * np.float32(factor)))
    return require(mask.rebased(mask.root.derive("Mul", np.array(factor, mask.dtype))), at, MISFIT)


def _scores(claims: Claims, value: Value, shape: Shape, depth: int = 0) -> Scores | None:
    operation = claims.made_by(value, *STEPS)
    if operation is None or depth > LONGEST_CHAIN or value.dtype not in FLOATS:
        return None

    def behind(operand: Value) -> Scores | None:
        return _scores(claims, operand, shape, depth + 1)

    def aligned(operand: Value) -> Value:
        return require(operand.reshaped(shape), operation, MISFIT)

    def added(scores: Scores, operand: Value, factor: float = 1) -> Scores:
        mask = masks.additive(aligned(operand)) or aligned(operand)
        return scores.then(operation, mask if factor == 1 else _times(mask, factor, operation))

    if found := scaled(operation):
        scores = behind(found[0])
        return scores and scores.times(operation, found[1])
    match operation.kind, operation.inputs:
        case "matmul", _ if is_quantised(operation):
            return None
        case "to_grid", (operand,) if scores := behind(operand):
            is_bare = len(scores.operations) == 1 and scores.scale == 1 and not scores.masks
            require(is_bare, operation, "it rounds the scores after a scale or a mask")
            return scores.then(operation)
        case "matmul", (_, _, *addend) if operation.result.shape[-2:] == shape[1:]:
            start = Scores((), operation.attributes.get("alpha", 1.0))
            beta = operation.attributes.get("beta", 1)
            return added(start, addend[0], beta) if addend else start.then(operation)
        case "cast", (operand,) if scores := behind(operand):
            return scores.then(operation)
        case "add", _:
            # A learned bias can be a product too; the scores are the one without weights.
            ways = [(s, other) for ours, other in operation.orders() if (s := behind(ours))]
            ways.sort(key=lambda way: way[0].operations[0].inputs[1].root.load is not None)
            return added(*ways[0]) if ways else None
        case "sub", (operand, other) if scores := behind(operand):
            return added(scores, other, -1)
        case "max", _:
            for ours, floor in operation.orders():
                if floor.scalar == LOWEST and (scores := behind(ours)):
                    return scores.clamped(operation)
        case "where", (condition, if_true, if_false):
            for ours, other, holds in ((if_true, if_false, True), (if_false, if_true, False)):
                if other.scalar is not None and (scores := behind(ours)):
                    mask = masks.visibility(aligned(condition), holds, other.scalar, replaces=True)
                    return scores.then(operation, require(mask, operation, MISFIT))
    return None


def _softmax_behind(claims: Claims, value: Value) -> list[Operation]:
    """The casts and the NaN guard between a Softmax and `value`, then the Softmax; or nothing."""
    operation = claims.made_by(value, "softmax", "cast", "where")
    if operation is None or value.dtype not in FLOATS:
        return []
    if operation.kind == "softmax":
        return [operation]
    passed = [operation]
    if operation.kind == "where":
        condition, zero, shares = operation.inputs
        test = claims.made_by(condition, "isnan")
        if test is None or zero.scalar != 0 or not test.inputs[0].same_elements(shares):
            return []
        passed.append(test)
    rest = _softmax_behind(claims, operation.inputs[-1])
    return rest and passed + rest


def _unscaled(claims: Claims, value: Value, operations: list[Operation]) -> tuple[Value, float]:
    """Takes scalar factors off Q or K, through any views, while a kernel can still read it."""
    factor = 1.0
    while (operation := claims.feeding(value.root, "mul", "div")) and (found := scaled(operation)):
        inner = value.rebased(found[0])
        if not inner or not any(in_rows(2)(layout) for _, layout in claims.placements(inner)):
            break
        operations.append(operation)
        value, factor = inner, factor * found[1]
    return value, factor


def read(claims: Claims, second: Operation) -> Block | None:
    shares, v, *addend = second.inputs
    if is_quantised(second):
        return None
    rounding = claims.made_by(shares, "to_grid")
    operations = _softmax_behind(claims, rounding.inputs[0] if rounding else shares)
    blocker = None if operations or v.root.load else claims.made_by(shares, "where", "mul")
    if blocker and any(_softmax_behind(claims, operand) for operand in blocker.inputs):
        raise Declined(
            blocker, "it changes the probabilities between Softmax and the product with V"
        )
    if not operations or shares.size != operations[-1].result.size:
        return None
    softmax = operations[-1]
    count, _, keys = shape = (product(shares.shape[:-2]), *shares.shape[-2:])
    axes, extents = softmax.attributes["axes"], softmax.result.shape
    over_keys = product(extents[axes[0] :]) == product(extents[axis] for axis in axes) == keys
    scores = _scores(claims, softmax.inputs[0], shape)
    if scores is None:
        if v.root.load is None and (blocker := softmax.inputs[0].root.producer):
            reason = "only a scale and masks may stand between the product of Q and K and Softmax"
            raise Declined(blocker, reason)
        return None
    where = f"axis {axes[0]}" if len(axes) == 1 else f"axes {axes}"
    require(over_keys, softmax, f"Softmax is over {where}, not the keys")
    plain = not addend and second.attributes.get("alpha", 1) == 1
    require(plain, second, "the product with V has a scale or a bias")

    def flat(value: Value) -> Value:
        return require(value.reshaped((count, *value.shape[-2:])), second, MISFIT)

    first = scores.operations[0]
    operations = [second, *filter(None, [rounding]), *operations, *scores.operations]
    for cast in (operation for operation in operations if operation.kind == "cast"):
        fine = cast.result.dtype.itemsize >= second.result.dtype.itemsize
        require(fine, cast, "it rounds to a narrower type than the result has")
    q, k, scale = flat(first.inputs[0]), flat(first.inputs[1].swapped()), scores.scale
    grid = next((op.attributes["grid"] for op in scores.operations if op.kind == "to_grid"), None)
    if grid is None:  # or else the factors of Q and K count before the rounding
        (q, q_factor), (k, k_factor) = (_unscaled(claims, x, operations) for x in (q, k))
        scale = scale * q_factor * k_factor
    probability_grid = rounding.attributes["grid"] if rounding else None
    # ORT's QuantizeLinear takes NaN to its lowest value, which for probabilities is mostly 0.
    guarded = any(operation.kind == "isnan" for operation in operations) or (
        probability_grid is not None and probability_grid.lowest == 0
    )
    return Block(
        operations,
        q,
        k,
        flat(v),
        flat(second.result),
        scale,
        scores.masks,
        guarded,
        score_grid=grid,
        probability_grid=probability_grid,
    )
