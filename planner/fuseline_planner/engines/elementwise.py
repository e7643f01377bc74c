"""Chains of functions of single elements, grown backwards from the last one."""

import heapq
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fuseline_kernels.problems.elementwise import Elementwise, Step
from fuseline_kernels.problems.functions import FUNCTIONS
from fuseline_planner.engines.pieces import rotation
from fuseline_planner.graph.layout import align
from fuseline_planner.graph.values import FLOATS, Operation, Value
from fuseline_planner.partition.claims import Claims, Engine, Match
from fuseline_planner.partition.operands import Operands

Term = int | float  # a register or a constant
Emit = Callable[..., int]
LONGEST_CHAIN = 24  # operations; a longer one is cut, so that its registers stay in cache
MOST_OPERANDS = 8
HELD_EXACTLY = (FLOATS - {np.dtype(np.float64)}) | {np.dtype(bool)}
EVERYWHERE = frozenset({"cpu", "cuda"})


def _ramp(emit: Emit, x: Term, alpha: float, beta: float) -> int:
    return emit("min", emit("max", emit("add", emit("mul", x, alpha), beta), 0.0), 1.0)


def _leaky(emit: Emit, x: Term, slope: Term) -> int:
    return emit("where", emit("less", x, 0.0), emit("mul", x, slope), x)


def _sign(emit: Emit, x: Term) -> int:
    not_positive = emit("where", emit("less", x, 0.0), -1.0, x)
    return emit("where", emit("less", 0.0, x), 1.0, not_positive)


def _folded(function: str) -> Callable[..., Term]:
    def fold(emit: Emit, given: Mapping[str, Any], total: Term, *others: Term) -> Term:
        for other in others:
            total = emit(function, total, other)
        return total

    return fold


# Kinds that are no single function of the kernels', as (emit, attributes, *operands) -> result.
COMPOUND: dict[str, Callable[..., Term]] = {
    "cast": lambda emit, given, x: emit("identity", x),
    "clip": lambda emit, given, x, low, high: emit("min", emit("max", x, low), high),
    "hardsigmoid": lambda emit, given, x: _ramp(emit, x, given["alpha"], given["beta"]),
    "hardswish": lambda emit, given, x: emit("mul", x, _ramp(emit, x, 1 / 6, 0.5)),
    "leakyrelu": lambda emit, given, x: _leaky(emit, x, given["alpha"]),
    "prelu": lambda emit, given, x, slope: _leaky(emit, x, slope),
    "sign": lambda emit, given, x: _sign(emit, x),
    **{f"{name}_of_many": _folded(name) for name in ("add", "max", "min")},
}
KINDS = frozenset({*FUNCTIONS, *COMPOUND})


def _is_computable(operation: Operation) -> bool:
    """In fp32 registers. A cast that rounds is not; what sizes alone decide is left to ORT."""
    result = operation.result
    varying = [value for value in (*operation.inputs, result) if value.scalar is None]
    if operation.kind == "cast" and result.dtype.itemsize <= operation.inputs[0].dtype.itemsize:
        return False
    return result.from_data and all(x.dtype in HELD_EXACTLY for x in varying)


def _chain(claims: Claims, last: Operation) -> list[Operation]:
    """A producer joins once all of its readers have, so that the chain has one result."""
    chain, operands = [last], {x.root for x in last.inputs if x.scalar is None}
    pending: list[tuple[int, Operation]] = []
    seen: set[Operation] = set()
    operation = last
    while True:
        for operand in operation.inputs:
            if (producer := claims.made_by(operand, *KINDS)) and producer not in seen:
                seen.add(producer)
                heapq.heappush(pending, (-producer.index, producer))
        while pending and len(chain) < LONGEST_CHAIN:
            operation = heapq.heappop(pending)[1]
            uses = claims.graph.uses(operation.result)
            inside = all(use.operation in chain and use.value.whole for use in uses)
            grown = operands - {operation.result}
            grown |= {x.root for x in operation.inputs if x.scalar is None}
            if inside and len(grown) <= MOST_OPERANDS and _is_computable(operation):
                chain.append(operation)
                operands = grown
                break
        else:
            return chain[::-1]


def _steps(chain: list[Operation], leaves: list[Value]) -> tuple[Step, ...]:
    steps: list[Step] = []
    registers: dict[Operation | None, Term] = {}

    def emit(function: str, *arguments: Term) -> int:
        steps.append(Step(function, arguments))
        return len(leaves) + len(steps) - 1

    def term(value: Value) -> Term:
        if value.scalar is not None:
            return value.scalar
        if value.whole in registers:
            return registers[value.whole]
        return next(place for place, leaf in enumerate(leaves) if leaf.same_elements(value))

    for operation in chain:
        terms = map(term, operation.inputs)
        if compound := COMPOUND.get(operation.kind):
            registers[operation] = compound(emit, operation.attributes, *terms)
        else:
            registers[operation] = emit(operation.kind, *terms)
    return tuple(steps)


def match(claims: Claims, last: Operation) -> Match | None:
    if last.kind in rotation.KINDS:
        return Match([last], [last.result], [rotation.rotary_call(claims, last)])
    if last.result.dtype not in FLOATS or not _is_computable(last):
        return None
    chain = _chain(claims, last)
    if all(operation.kind == "cast" for operation in chain):
        return None
    if len(chain) == 1 and len(last.nodes) == 1:
        return Match(chain, [last.result], inherited_on=EVERYWHERE)
    leaves: list[Value] = []
    for operand in (x for operation in chain for x in operation.inputs):
        known = operand.scalar is not None or operand.whole in chain
        if not known and not any(leaf.same_elements(operand) for leaf in leaves):
            leaves.append(operand)

    # Where views split the elements in ways that share no axes, ORT makes those views first.
    nearest = align([leaf.layout.flat for leaf in leaves]) is None
    operands = Operands(claims, last)
    flat = [leaf.reshaped((last.result.size,)) for leaf in leaves]
    shape, views = operands.views([operands.read(x, lambda _: True, nearest) for x in flat])
    operands.write_dense(last.result)
    steps = _steps(chain, leaves)
    problem = Elementwise(
        inputs=operands.inputs,
        outputs=operands.outputs,
        shape=shape,
        operands=tuple(views),
        steps=steps,
        results=(len(leaves) + len(steps) - 1,),
    )
    return Match(chain, [last.result], [operands.call(problem)])


ENGINE = Engine(KINDS | set(rotation.KINDS), match, backwards=True)
