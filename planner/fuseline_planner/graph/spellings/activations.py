"""GELU and SiLU, however their products and sums are grouped.

Each is a polynomial in x and t = f(a polynomial in x), so we expand what the model has and compare
coefficients.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import TypeAlias

import numpy as np

from fuseline_planner.graph.semantic import Lookalike, SemanticGraph
from fuseline_planner.graph.spellings.raising import Spelling
from fuseline_planner.graph.values import FLOATS, Operation, Value, made_by

Polynomial: TypeAlias = dict[tuple[int, int], float]  # (power of x, power of t) -> coefficient

ARITHMETIC = ("add", "sub", "mul", "div", "pow", "neg")
DEPTH = 6  # the longest chain of arithmetic on either side of f
SLOPE = math.sqrt(2 / math.pi)
HALF_SUM: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
# f -> (activation, f's argument, the result)
FORMS: dict[str, tuple[str, Polynomial, Polynomial]] = {
    "erf": ("gelu", {(1, 0): math.sqrt(0.5)}, HALF_SUM),
    "tanh": ("gelu_tanh", {(1, 0): SLOPE, (3, 0): SLOPE * 0.044715}, HALF_SUM),
    "sigmoid": ("silu", {(1, 0): 1.0}, {(1, 1): 1.0}),
}


def _sum(terms: Iterable[tuple[tuple[int, int], float]]) -> Polynomial:
    total: Polynomial = defaultdict(float)
    for powers, coefficient in terms:
        total[powers] += coefficient
    return dict(total)


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    return _sum(((i + k, j + m), c * d) for (i, j), c in a.items() for (k, m), d in b.items())


def _negated(a: Polynomial) -> Polynomial:
    return _times(a, {(0, 0): -1.0})


def _expanded(
    value: Value, x: Value, f: Operation, parts: list[Operation], depth: int = DEPTH
) -> Polynomial | None:
    if value.scalar is not None:
        return {(0, 0): value.scalar}
    if value.same_elements(x) or value.whole is f:
        return {(0, 1) if value.whole is f else (1, 0): 1.0}
    operation = made_by(value, *ARITHMETIC)
    if operation is None or depth == 0:
        return None
    operands = [_expanded(operand, x, f, parts, depth - 1) for operand in operation.inputs]
    a, b = operands[0], operands[-1]
    if a is None or b is None:
        return None
    parts.append(operation)
    number = operation.inputs[-1].scalar
    match operation.kind:
        case "neg":
            return _negated(a)
        case "mul":
            return _times(a, b)
        case "div" if number:
            return _times(a, {(0, 0): 1 / number})
        case "pow" if number in (2, 3):
            return reduce(_times, [a] * int(number or 0))
        case "add" | "sub":
            b = b if operation.kind == "add" else _negated(b)
            return _sum([*a.items(), *b.items()])
    return None


def _ancestors(value: Value, depth: int = DEPTH) -> Iterator[Value]:
    yield value
    if depth and (operation := made_by(value, *ARITHMETIC)):
        for operand in operation.inputs:
            if operand.scalar is None:
                yield from _ancestors(operand, depth - 1)


def _descendants(graph: SemanticGraph, value: Value) -> Iterator[Operation]:
    for _ in range(DEPTH):
        use = graph.sole_use(value)
        if use is None or use[0].kind not in ARITHMETIC:
            return
        yield use[0]
        value = use[0].result


def _equal(found: Polynomial | None, wanted: Polynomial, slack: float) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[key], wanted[key], rel_tol=slack) for key in wanted)


def _slack(graph: SemanticGraph, parts: list[Operation]) -> float:
    """Exporters round the constants to the type that they store, and authors to six digits."""
    stored = {graph.stored_type(x.root) for part in parts for x in part.inputs} & FLOATS
    return max(5e-6, *(2 * float(np.spacing(dtype.type(1))) for dtype in stored))


def read(graph: SemanticGraph, f: Operation) -> Spelling | Lookalike | None:
    if f.kind not in FORMS or f.result.dtype not in FLOATS:
        return None
    kind, argument, result = FORMS[f.kind]
    lookalike = None
    for x in _ancestors(f.inputs[0]):
        inner = [f]
        found = _expanded(f.inputs[0], x, f, inner)
        if found is None or found.keys() != argument.keys():
            continue
        wanted = result
        if f.kind == "erf" and found[1, 0] < 0:  # erfc(-u) is exported as 1 - erf(-u)
            found, wanted = _negated(found), result | {(1, 1): -result[1, 1]}
        for last in _descendants(graph, f.result):
            outer: list[Operation] = []
            shaped = x.reshaped(last.result.shape)
            outcome, slack = _expanded(last.result, x, f, outer), _slack(graph, inner + outer)
            if not shaped or not _equal(outcome, wanted, slack):
                continue
            if _equal(found, argument, slack):
                return Spelling(kind, (shaped,), inner + outer)
            slope = f"{found[1, 0]:.6g} x, not {argument[1, 0]:.6g} x"
            what = slope if len(found) == 1 else "a cubic with other constants"
            lookalike = Lookalike(
                "activation", f, f"this is not {kind}: the argument of {f.kind} is {what}"
            )
    return lookalike
