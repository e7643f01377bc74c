"""A router: the logits of tiles of rows, as exact as fp32, and then each row's best experts."""

import triton
import triton.language as tl

from fuseline_kernels.cuda.kernels.gemm import dot, rounded

_NEVER = tl.constexpr(float("-inf"))


@triton.jit
def _product_in_parts(x: tl.tensor, high: tl.tensor, low: tl.tensor, tile: tl.tuple) -> tl.tensor:
    """3xTF32: each operand is a sum of two TF32 numbers, and only low times low is left out."""
    x_high = rounded(x.to(tl.float32), tile)
    small = dot(x_high, low, None, tile)
    if x.dtype == tl.float32:  # a half has no low part
        small = dot(rounded(x - x_high, tile), high, small, tile)
    return dot(x_high, high, small, tile)


@triton.jit
def router_logits(
    x: tl.tensor,
    weights: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    DEPTH: tl.constexpr,
    PITCH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    tile: tl.tuple,
) -> None:
    """The grid is tiles of rows, tiles of experts, and splits of the depth."""
    row = (tl.program_id(0) * tile.M + tl.arange(0, tile.M)[:, None]).to(tl.int64)
    column, split = tl.program_id(1) * tile.N + tl.arange(0, tile.N), tl.program_id(2)
    steps: tl.constexpr = PITCH // tile.K
    start, stop = split * steps // SPLITS, (split + 1) * steps // SPLITS
    total = tl.zeros((tile.M, tile.N), tl.float32)
    tl.assume(start < stop)  # see `own_steps` in gemm.py
    for step in range(start, stop):
        k = step * tile.K + tl.arange(0, tile.K)[None, :]
        values = tl.load(x + row * DEPTH + k, (row < rows) & (k < DEPTH), 0.0)
        at = weights + column[:, None].to(tl.int64) * PITCH + k
        high = tl.trans(tl.load(at))
        if tile.TF32:
            # Tensor cores truncate as they add, so the long sum is kept out of them.
            total += _product_in_parts(values, high, tl.trans(tl.load(at + COLUMNS * PITCH)), tile)
        else:
            total = dot(values.to(tl.float32), high, total, tile)
    tl.store(partials + (row * SPLITS + split) * COLUMNS + column[None, :], total, row < rows)


@triton.jit
def choose_experts(
    partials: tl.tensor,
    bias: tl.tensor,
    shares: tl.tensor,
    indices: tl.tensor,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    CHOSEN: tl.constexpr,
    RENORMALISED: tl.constexpr,
) -> None:
    """One row for each block."""
    row = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, EXPERT_BLOCK)
    real = expert < EXPERTS
    logits = tl.zeros((EXPERT_BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        logits += tl.load(partials + (row * SPLITS + split) * COLUMNS + expert, real, 0.0)
    logits = tl.where(real, logits + tl.load(bias + expert, real, 0.0), _NEVER)
    odds = tl.exp(logits - tl.max(logits))

    # NaN ranks last, so that a row of them still names distinct experts.
    merit = tl.where(logits == logits, logits, _NEVER)
    rank = tl.full((EXPERT_BLOCK,), CHOSEN, tl.int32)
    for place in range(CHOSEN):
        free = real & (rank == CHOSEN)
        best = tl.max(tl.where(free, merit, _NEVER))
        winner = tl.min(tl.where(free & (merit == best), expert, EXPERT_BLOCK))
        rank = tl.where(expert == winner, place, rank)
    chosen = rank < CHOSEN
    odds /= tl.sum(tl.where(chosen, odds, 0.0) if RENORMALISED else odds)
    tl.store(shares + row * CHOSEN + rank, odds.to(shares.dtype.element_ty), chosen)
    tl.store(indices + row * CHOSEN + rank, expert.to(indices.dtype.element_ty), chosen)
