"""A mixture of experts: two grouped products over the sorted pairs, and each row's sum."""

import triton
import triton.language as tl

from fuseline_kernels.cuda.kernels.gemm import gated, grouped_tile, multiply, open_rows, store_tile


@triton.jit
def expert_product(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    spans: tl.tensor,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    CHOSEN: tl.constexpr,
    GATE: tl.constexpr,
    tile: tl.tuple,
) -> None:
    """The gate and up projections if `GATE` names an activation, and else the down projection.

    The first writes its rows sorted by expert. The second puts them back in the order of the pairs.
    """
    column_tiles = tl.cdiv(COLUMNS, tile.N)
    row_tiles = tl.num_programs(0) // column_tiles
    row_tile, column_tile = grouped_tile(tl.program_id(0), row_tiles, column_tiles)
    each = tl.arange(0, EXPERT_BLOCK)
    firsts = tl.load(spans + 2 * each, each < EXPERTS, 0)
    tiles = tl.cdiv(tl.load(spans + 2 * each + 1, each < EXPERTS, 0) - firsts, tile.M)
    passed = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(passed.to(tl.int32))
    if expert >= EXPERTS:
        return
    first = tl.load(spans + 2 * expert) + (row_tile - tl.sum(tl.where(passed, tiles, 0))) * tile.M
    end = tl.load(spans + 2 * expert + 1)
    live = first + tl.arange(0, tile.M) < end
    place = tl.minimum(first + tl.arange(0, tile.M), end - 1)
    source = place if GATE is None else tl.load(order + place) // CHOSEN

    first_column = column_tile * tile.N
    first_weight = expert * COLUMNS + first_column
    a = x + source.to(tl.int64) * DEPTH
    b = open_rows(weights, first_weight, tile.N)
    ragged: tl.constexpr = DEPTH if DEPTH % tile.K else None
    total = multiply(a, 0, b, first_weight, 0, tl.cdiv(DEPTH, tile.K), ragged, tile)
    if GATE is None:
        store_tile(out, total, tl.load(order + place), live, first_column, COLUMNS)
    else:
        store_tile(out, gated(total, GATE), place, live, first_column // 2, COLUMNS // 2)


@triton.jit
def combine(
    results: tl.tensor,
    shares: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in range(CHOSEN):
        pair = row * CHOSEN + rank
        index = tl.load(indices + pair)
        if (index >= 0) & (index < EXPERTS):  # nothing was computed for any other index
            result = tl.load(results + pair * WIDTH + column, column < WIDTH, 0.0)
            total += tl.load(shares + pair).to(tl.float32) * result
    tl.store(out + row * WIDTH + column, total.to(out.dtype.element_ty), column < WIDTH)
