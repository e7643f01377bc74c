"""An attention block, however it was spelled, and the kernel calls that compute it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import final

import onnx_ir as ir

from fuseline_kernels.problems.attention import Attention, Bias, Hide
from fuseline_kernels.problems.quantisation import Grid
from fuseline_planner.engines.pieces import rotation
from fuseline_planner.graph.masks import Visibility
from fuseline_planner.graph.values import Derived, Operation, Value
from fuseline_planner.partition.claims import Claims, Match, fixed
from fuseline_planner.partition.operands import Operands, in_rows, strided


@final
@dataclass(frozen=True)
class Block:
    operations: Sequence[Operation]  # the one that makes the result is first
    q: Value  # (batch, queries, head), where the batch holds heads and windows too
    k: Value  # (batch, keys, head)
    v: Value  # (batch, keys, value head)
    out: Value  # (batch, queries, value head), as a view of the result
    scale: float
    masks: Sequence[Value | Visibility]  # a value is a bias; all are (batch, queries, keys)
    zeroes_nan: bool
    rewrites: Mapping[ir.Value, Derived] = field(default_factory=dict)
    score_grid: Grid | None = None
    probability_grid: Grid | None = None

    @property
    def mask_values(self) -> list[Value]:
        """What its masks read. The matcher may have negated or scaled the graph's own tensors."""
        given = (mask.keep if isinstance(mask, Visibility) else mask for mask in self.masks)
        return [value for value in given if value]


def _rotations(claims: Claims, block: Block) -> tuple[list[Operation], list[Operation]]:
    """The rotary embeddings of Q and K, and the Concat that appends rotated keys to a cache."""

    def behind(value: Value, *kinds: str) -> list[Operation]:
        found = claims.made_by(value.root, *kinds)
        return [found] if found else []

    rotations = behind(block.q, *rotation.KINDS) + behind(block.k, *rotation.KINDS)
    for cache in behind(block.k, "concat"):
        if appended := behind(cache.inputs[-1], *rotation.KINDS):
            return list(dict.fromkeys(rotations + appended)), [cache]
    return list(dict.fromkeys(rotations)), []


def lowered(claims: Claims, block: Block) -> Match:
    anchor = block.operations[0]
    (_, queries, head_size), (_, keys, value_size) = block.q.shape, block.v.shape
    operands = Operands(claims, anchor)
    placed = [operands.read(value, in_rows(2)) for value in (block.q, block.k, block.v)]
    placed.append(operands.write(block.out, in_rows(2)))
    placed += [operands.read(value, strided(2)) for value in block.mask_values]
    batch, (q, k, v, out, *views) = operands.views(placed)
    masks = [
        Hide(mask.keep and views.pop(0), mask.causal_offset, mask.fill, mask.replaces)
        if isinstance(mask, Visibility)
        else Bias(views.pop(0))
        for mask in block.masks
    ]
    problem = Attention(
        inputs=operands.inputs,
        outputs=operands.outputs,
        batch=batch,
        queries=queries,
        keys=keys,
        head_size=fixed(head_size, anchor, "the head size"),
        value_size=fixed(value_size, anchor, "the head size"),
        q=q,
        k=k,
        v=v,
        out=out,
        scale=block.scale,
        masks=tuple(
            m for m in masks if isinstance(m, Bias) or m.keep or m.causal_offset is not None
        ),
        zeroes_nan=block.zeroes_nan,
        score_grid=block.score_grid,
        probability_grid=block.probability_grid,
    )
    # On CUDA the rotations are left for the projections' epilogue.
    rotations, caches = _rotations(claims, block) if claims.target == "cpu" else ([], [])
    calls = [rotation.rotary_call(claims, operation) for operation in rotations]
    return Match(
        [*block.operations, *rotations, *caches],
        [block.out.root],
        [*calls, operands.call(problem, rewrites=block.rewrites)],
        kept=caches,
        shared=[
            part for mask in block.masks if isinstance(mask, Visibility) for part in mask.parts
        ],
    )
