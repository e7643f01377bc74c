"""Raises attention masks to what they mean: which keys a query sees, and what the rest get.

Every value here has the shape (batch, queries, keys). A mask that can't be read stays as it is, a
dense bias, and still fuses.
"""

from dataclasses import dataclass

import numpy as np

from fuseline_kernels.extents import Extent, exact_div, never_negative
from fuseline_planner.graph import ramps
from fuseline_planner.graph.layout import Layout, merged
from fuseline_planner.graph.values import FLOATS, Operation, Value

MOST_CONNECTIVES = 16  # And, Or and Not that are read through; what is behind them stays dense
_COMPARABLE = frozenset(map(np.dtype, (bool, np.int32, np.int64, np.float32)))  # by ORT's Equal


@dataclass(frozen=True)
class Visibility:
    keep: Value | None  # key padding, or a dense remainder
    causal_offset: Extent | None  # query i sees keys up to i + causal_offset
    fill: float
    replaces: bool = False
    parts: tuple[Operation, ...] = ()  # what a kernel no longer needs to have computed


def _operands(value: Value, *kinds: str) -> list[Value] | None:
    """The operands of the elementwise operation behind a view, each seen through that view."""
    operation = value.root.producer
    if operation is None or operation.kind not in kinds:
        return None
    seen = [value.rebased(operand) for operand in operation.inputs]
    return [operand for operand in seen if operand] if all(seen) else None


def _conjuncts(value: Value, holds: bool, parts: list[Operation]) -> list[tuple[Value, bool]]:
    """Conditions that are all (`holds`) true or false just when `value` is."""
    operands = _operands(value, "not", "and" if holds else "or")
    if operands is None or value.root.producer is None or len(parts) >= MOST_CONNECTIVES:
        return [(value, holds)]
    parts.append(value.root.producer)
    inner = holds if len(operands) == 2 else not holds
    return [found for operand in operands for found in _conjuncts(operand, inner, parts)]


def _margin(value: Value, holds: bool) -> Layout | None:
    """A ramp that is at least 0 just where the condition is as wanted."""
    margin = _compared(value) or _triangular(value)
    if margin is None or holds:
        return margin
    return Layout(ramps.times(margin, -1).axes, -margin.offset - 1)


def _compared(value: Value) -> Layout | None:
    operands = _operands(value, "less", "less_equal")
    low, high = map(ramps.ramp_of, operands) if operands else (None, None)
    gap = low and high and ramps.plus(high, ramps.times(low, -1))
    strict = bool(value.root.producer and value.root.producer.kind == "less")
    return gap and Layout(gap.axes, gap.offset - strict)


def _triangular(value: Value) -> Layout | None:
    """The margin of a window onto a triangle of ones, from Trilu or from a stored table."""
    value = (_operands(value, "cast") or [value])[0]
    root, operation = value.root, value.root.producer
    if len(root.shape) < 2 or root.size != root.shape[-2] * root.shape[-1]:
        return None
    sign = 1
    if operation and operation.kind == "triangle" and operation.inputs[0].scalar == 1:
        given = [ramps.ramp_of(k) for k in operation.inputs[1:]] or [Layout(())]
        if given[0] is None:
            return None
        diagonal, sign = given[0].offset, -1 if operation.attributes.get("upper", 1) else 1
    elif root.is_inspectable:
        table = root.array().reshape(root.array().shape[-2:]) != 0
        diagonal = last = int(table[0].sum()) - 1
        if not np.array_equal(table, np.tril(np.ones_like(table), last)):
            return None
    else:
        return None
    (batch, queries, keys), width = value.shape, root.shape[-1]
    first_row = exact_div(value.layout.offset, width)
    if never_negative(keys - width - 1):  # its rows were laid end to end
        return None
    if first_row is None or value.layout.axes != Layout.of(value.shape, [0, width, 1]).axes:
        return None
    return ramps.times(Layout.of((batch, queries, keys), [0, 1, -1], first_row + diagonal), sign)


def _as_kept(value: Value, holds: bool) -> Value | None:
    return value if holds else value.rebased(value.root.derive("Not"))


def _is_exact(cast: Value, operand: Value) -> bool:
    """Whether a cast gives 0 just for 0, and 1 just for 1."""
    if operand.dtype in FLOATS:
        return cast.dtype in FLOATS and cast.dtype.itemsize > operand.dtype.itemsize
    return cast.dtype in FLOATS or cast.dtype.itemsize > operand.dtype.itemsize


def _before_expansion(condition: Value, holds: bool, parts: list[Operation]) -> Value | None:
    """The keys that are kept, read from a mask before it was repeated for every query.

    transformers expands the mask first, and then converts it: `(1 - mask.float()).bool()`.
    """
    x, number = condition, 0  # the condition is x != number
    passed: list[Operation] = []
    while (operation := x.root.producer) and (operands := _operands(x, "cast", "sub")):
        if operation.kind == "sub" and number == 0 and operands[0].scalar == 1:
            number = 1
        elif operation.kind == "sub" or not (x is condition or _is_exact(x, operands[0])):
            break
        x = operands[-1]
        passed.append(operation)
    if x.root.size == condition.root.size or x.dtype not in _COMPARABLE or x.root.source is None:
        return None
    if x.dtype == bool:
        keep = _as_kept(x, holds == (number == 0))
    else:
        equal = x.rebased(x.root.equal_to(number))
        keep = equal and _as_kept(equal, not holds)
    parts += passed if keep else []
    return keep


def visibility(condition: Value, holds: bool, fill: float, replaces: bool) -> Visibility | None:
    """Reads a boolean mask under which a key is seen where `condition` is `holds`."""
    parts: list[Operation] = []
    unread: list[tuple[Value, bool]] = []
    causal_offset: Extent | None = None
    diagonal = tuple(merged([pair]) for pair in zip(condition.shape, (0, 1, -1), strict=True))
    for value, wanted in _conjuncts(condition, holds, parts):
        margin = _margin(value, wanted)
        limits = margin and ramps.bounds(margin)
        if margin and margin.axes == diagonal and causal_offset is None:
            causal_offset = margin.offset
        elif not (value.scalar == wanted or (limits and never_negative(limits[0]))):
            unread.append((value, wanted))
            continue
        parts += filter(None, [value.root.producer])
    if len(unread) > 1:  # a kernel reads one tensor, so it gets the whole mask
        unread, parts, causal_offset = [(condition, holds)], [], None
    keep = (_before_expansion(*unread[0], parts) or _as_kept(*unread[0])) if unread else None
    if unread and keep is None:
        return None
    return Visibility(keep, causal_offset, fill, replaces, tuple(parts))


def additive(mask: Value) -> Visibility | None:
    """Reads a float mask that is Where(condition, 0, fill), or the other way round."""
    operands, where = _operands(mask, "where"), mask.root.producer
    if operands is None or where is None:
        return None
    condition, if_true, if_false = operands[0], operands[1].scalar, operands[2].scalar
    tested = _operands(condition, "cast")
    if tested and tested[0].same_elements(operands[2]):  # x.masked_fill(x.bool(), fill)
        if_false = 0
    if if_true is None or if_false is None or 0 not in (if_true, if_false):
        return None
    fill = if_true or if_false
    # In fp16, adding the lowest number leaves nothing of a score, as it does in fp32.
    swamps = mask.dtype == np.float16 and fill == float(np.finfo(np.float16).min)
    found = visibility(condition, if_true == 0, fill, swamps)
    return found and Visibility(
        found.keep, found.causal_offset, fill, swamps, (where, *found.parts)
    )
