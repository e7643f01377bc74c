"""Chains of elementwise operations, grown backwards from the last one.

On CUDA a chain also takes integers, casts, lookups and Concat, and is a kernel of ours however
short it is, so that nothing is left to ORT between the other engines.
"""

from fuseline_kernels.extents import symbols
from fuseline_planner.engines.pieces import rotation
from fuseline_planner.engines.pieces.chains import chain_to, is_computable
from fuseline_planner.graph.values import FLOATS, Operation
from fuseline_planner.partition.claims import Claims, Engine, Match
from fuseline_planner.partition.formulas import (
    KINDS,
    formula_call,
)


def match(claims: Claims, last: Operation) -> Match | None:
    result = last.result
    if last.kind in rotation.KINDS:
        return Match([last], [result], [rotation.rotary_call(claims, last)])
    if not is_computable(claims, last):
        return None
    if claims.target == "cuda":
        # What is left is folded by ORT, or is arithmetic on sizes, which it keeps on the host.
        if not (result.from_data or symbols(*result.shape)) or claims.sizes_itself(last):
            return None
        chain = chain_to(claims, last)
        return Match(chain, [result], [formula_call(claims, chain)])
    chain = chain_to(claims, last) if result.dtype in FLOATS else []
    if all(operation.kind == "cast" for operation in chain):
        return None
    if len(chain) == 1 and len(last.nodes) == 1 and last.kind != "to_grid":
        return Match(chain, [result], inherited_on=frozenset({"cpu"}))
    return Match(chain, [result], [formula_call(claims, chain)])


_ON_CUDA = {"concat", "gather", "matmul", "opaque"}
ENGINE = Engine(KINDS | _ON_CUDA | set(rotation.KINDS), match, backwards=True)
