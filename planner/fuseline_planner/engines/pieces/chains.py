"""Grows a chain of elementwise operations backwards from its last one."""

import heapq

import numpy as np

from fuseline_planner.graph.values import FLOATS, Operation
from fuseline_planner.partition.claims import Claims, Declined
from fuseline_planner.partition.formulas import KINDS, Formula, is_expressible, tables_of

LONGEST_CHAIN = 24  # operations; a longer one is cut, so that its registers stay in cache
MOST_OPERANDS = 8
HELD_EXACTLY = (FLOATS - {np.dtype(np.float64)}) | {np.dtype(bool)}


def is_computable(claims: Claims, operation: Operation) -> bool:
    """The CPU kernel computes only in fp32, and leaves shape arithmetic to ORT."""
    if claims.target == "cuda":
        return is_expressible(operation)
    result = operation.result
    varying = [value for value in (*operation.inputs, result) if value.scalar is None]
    if operation.kind == "cast" and result.dtype.itemsize <= operation.inputs[0].dtype.itemsize:
        return False
    is_function = operation.kind in KINDS
    return is_function and result.from_data and all(x.dtype in HELD_EXACTLY for x in varying)


def _joins(claims: Claims, chain: list[Operation], producer: Operation) -> bool:
    """A producer joins once all of its readers have, so that the chain has one result."""
    if not (claims.is_free(producer) and is_computable(claims, producer)):
        return False
    result, through_views = producer.result, False
    if claims.target == "cuda" and result in claims.read:  # as attention does a part of its mask
        return False
    for reader, view in claims.graph.uses(result):
        if reader not in chain or view in tables_of(reader):
            return False
        through_views |= not view.whole
    longer = [*chain, producer]
    if through_views or tables_of(producer):
        # Behind a view that repeats it, a function would be computed again for each repeat.
        repeated = through_views and result.size != chain[0].result.size
        costly = result.dtype in FLOATS and producer.kind != "cast" and not tables_of(producer)
        if claims.target == "cpu" or (repeated and costly):
            return False
    elif claims.target == "cpu":
        read = {x.root for operation in longer for x in operation.inputs if x.scalar is None}
        return len(read - {operation.result for operation in longer}) <= MOST_OPERANDS
    try:
        formula = Formula(chain[0], chain[0].result, longer)
    except Declined:
        return False
    return formula.reads <= MOST_OPERANDS and formula.shares_axes


def chain_to(claims: Claims, last: Operation) -> list[Operation]:
    chain: list[Operation] = []
    pending, seen = [(-last.index, last)], {last}
    while pending and len(chain) < LONGEST_CHAIN:
        operation = heapq.heappop(pending)[1]
        if chain and not _joins(claims, chain, operation):
            continue
        chain.append(operation)
        for producer in (operand.root.producer for operand in operation.inputs):
            if producer and producer not in seen:
                seen.add(producer)
                heapq.heappush(pending, (-producer.index, producer))
    return chain[::-1]
