"""Attention over a paged cache: `append` writes the new keys and values, and `attend` reads all.

A block is started for each row, but only the first row of a tile does any work. A tile is a run of
one sequence's rows, and its queries are their heads of one group. Blocks that split a tile's keys
leave their sums in `partials`, and `join` merges them.
"""

import triton
import triton.language as tl

from fuseline_kernels.cuda.kernels.gemm import awaited, dot, rounded
from fuseline_kernels.cuda.kernels.masks import NEVER


@triton.jit
def _page_starts(
    cache: tl.tuple, sequence: tl.tensor, position: tl.tensor, group: tl.tensor, wanted: tl.tensor
) -> tl.tuple:
    """Where the pages of these positions start, and which of them are wanted and exist."""
    column = position // cache.PAGE
    listed = wanted & (sequence >= 0) & (sequence < cache.sequences)
    listed &= (position >= 0) & (column < cache.width)
    page = tl.load(cache.table + sequence.to(tl.int64) * cache.width + column, listed, -1)
    start = (page.to(tl.int64) * cache.GROUPS + group) * cache.ELEMENTS
    return start, (page >= 0) & (page < cache.pages)


@triton.jit
def append(k: tl.tuple, v: tl.tuple, cache: tl.tuple, places: tl.tuple, tile: tl.tuple) -> None:
    row, group = tl.program_id(0), tl.program_id(1)
    sequence, position = tl.load(places.sequences + row), tl.load(places.positions + row)
    start, exists = _page_starts(cache, sequence, position, group, row < places.rows)
    slot, row = position % cache.PAGE, row.to(tl.int64)
    column = tl.arange(0, tile.HEAD)
    key = tl.load(k.data + row * k.row + group * k.head + column, column < k.WIDTH)
    tl.store(cache.data + start + column * cache.PAGE + slot, key, exists & (column < k.WIDTH))
    column = tl.arange(0, tile.VALUE)
    value = tl.load(v.data + row * v.row + group * v.head + column, column < v.WIDTH)
    start += cache.PAGE * k.WIDTH + slot * cache.VALUE_STRIDE
    tl.store(cache.data + start + column, value, exists & (column < v.WIDTH))


@triton.jit
def _baseline(top: tl.tensor) -> tl.tensor:
    return tl.where(top == NEVER, 0.0, top)


@triton.jit
def _mean(total: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """A row of padding has no keys, and gets zeros."""
    return total / tl.where(weight == 0, 1.0, weight)


@triton.jit
def attend(
    q: tl.tuple,
    cache: tl.tuple,
    places: tl.tuple,
    scale: tl.tensor,  # of exponentials in base 2
    out: tl.tuple,
    partials: tl.tuple,
    tile: tl.tuple,
) -> None:
    first_row, split = tl.program_id(0), tl.program_id(2)
    group, part = tl.program_id(1) // tile.PARTS, tl.program_id(1) % tile.PARTS
    sequence = tl.load(places.sequences + first_row)
    before = tl.load(places.sequences + tl.maximum(first_row - 1, 0))
    if (first_row % tile.ROWS != 0) & (before == sequence):
        return

    query = part * tile.M + tl.arange(0, tile.M)
    row, head = first_row + query // tile.MEMBERS, group * tile.MEMBERS + query % tile.MEMBERS
    end_row = tl.minimum(places.rows, (first_row // tile.ROWS + 1) * tile.ROWS)
    is_other = tl.load(places.sequences + row, row < end_row, 0) != sequence
    inside = row < tl.min(tl.where(is_other, tl.minimum(row, end_row), end_row))
    ends = tl.load(places.positions + row, inside & (sequence >= 0), -1) + 1
    starts = tl.maximum(ends - tile.WINDOW, 0) if tile.WINDOW is not None else ends * 0
    end = tl.minimum(tl.max(ends), cache.width * cache.PAGE)
    first_tile = tl.min(tl.where(inside, starts, end)) // tile.N
    tiles = tl.cdiv(end, tile.N) - first_tile
    own = first_tile + tiles * split // tile.SPLITS, first_tile + tiles * (split + 1) // tile.SPLITS

    q_at = q.data + row.to(tl.int64) * q.row + head * q.head
    chunk, column = tl.arange(0, tile.CHUNK), tl.arange(0, tile.VALUE)
    top, weight = tl.full((tile.M,), NEVER, tl.float32), tl.zeros((tile.M,), tl.float32)
    total = tl.zeros((tile.M, tile.VALUE), tl.float32)
    for number in range(own[0], own[1]):
        key = number * tile.N + tl.arange(0, tile.N)
        start, exists = _page_starts(cache, sequence, key // cache.PAGE * cache.PAGE, group, True)
        scores = tl.zeros((tile.M, tile.N), tl.float32)
        for first in range(0, q.WIDTH, tile.CHUNK):
            depth = first + chunk
            q_part = tl.load(q_at[:, None] + depth, inside[:, None] & (depth < q.WIDTH), 0.0)
            k_at = cache.data + (start + key % cache.PAGE)[None, :] + depth[:, None] * cache.PAGE
            k_part = tl.load(k_at, exists[None, :] & (depth < q.WIDTH)[:, None], 0.0)
            scores = awaited(dot(rounded(q_part, tile), rounded(k_part, tile), scores, tile), tile)
        # Past the last key lies what an earlier sequence left, which may be NaN.
        seen = (key >= starts[:, None]) & (key < ends[:, None])
        scores = tl.where(seen, scores * scale, NEVER)
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, shrink = (
            tl.exp2(scores - _baseline(new_top)[:, None]),
            tl.exp2(top - _baseline(new_top)),
        )
        top, weight = new_top, weight * shrink + tl.sum(shares, 1)
        v_at = cache.data + start + cache.PAGE * q.WIDTH + key % cache.PAGE * cache.VALUE_STRIDE
        written = (exists & (key < end))[:, None] & (column < cache.VALUE_STRIDE)
        values = rounded(tl.load(v_at[:, None] + column, written, 0.0), tile)
        shares = rounded(shares.to(values.dtype), tile)
        total = awaited(dot(shares, values, total * shrink[:, None], tile), tile)

    place = row.to(tl.int64) * out.HEADS + head
    if tile.SPLITS == 1:
        out_at = out.data + place[:, None] * out.WIDTH + column
        tl.store(out_at, _mean(total, weight[:, None]), inside[:, None] & (column < out.WIDTH))
    else:
        place = place * tile.SPLITS + split
        tl.store(partials.tops + place, top, inside)
        tl.store(partials.weights + place, weight, inside)
        tl.store(partials.totals + place[:, None] * tile.VALUE + column, total, inside[:, None])


@triton.jit
def join(out: tl.tuple, partials: tl.tuple, tile: tl.tuple) -> None:
    query = tl.program_id(0).to(tl.int64)
    place, column = query * tile.SPLITS + tl.arange(0, tile.SPLITS), tl.arange(0, tile.VALUE)
    tops = tl.load(partials.tops + place)
    shares = tl.exp2(tops - _baseline(tl.max(tops)))
    weight = tl.sum(shares * tl.load(partials.weights + place))
    totals = tl.load(partials.totals + place[:, None] * tile.VALUE + column)
    mean = _mean(tl.sum(shares[:, None] * totals, 0), weight)
    tl.store(out.data + query * out.WIDTH + column, mean, column < out.WIDTH)
