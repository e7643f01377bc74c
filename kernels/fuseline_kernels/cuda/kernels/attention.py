"""Flash attention: an online softmax over tiles of keys."""

import triton
import triton.language as tl

from fuseline_kernels.cuda.kernels.gemm import dot, rounded
from fuseline_kernels.cuda.kernels.indexing import locate
from fuseline_kernels.problems.attention import DEAD_SCORE

_DEAD = tl.constexpr(DEAD_SCORE)
_NEVER = tl.constexpr(float("-inf"))
_SCAN = tl.constexpr(512)


@triton.jit
def _rows(
    data: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The addresses of some rows of a matrix, and which of them exist."""
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows)[:, None]
    if WIDTH < BLOCK:
        inside = inside & (column < WIDTH)
    return (data + row.to(tl.int64) * stride)[:, None] + column, inside


@triton.jit
def _live_keys(
    masks: tl.tuple,
    MASKS: tl.constexpr,
    head: tl.tensor,
    batch: tl.tuple,
    last_query: tl.tensor,
    keys: tl.tensor,
) -> tl.tuple:
    """A range outside which causality or key padding leaves these queries only dead scores."""
    low, high = 0, keys
    for i in tl.static_range(MASKS):
        if masks[i].KILLS and masks[i].causal is not None:
            high = tl.minimum(high.to(tl.int64), last_query.to(tl.int64) + masks[i].causal + 1)
            high = tl.maximum(high, 0).to(tl.int32)
        if masks[i].KILLS and masks[i].data is not None and masks[i].row is None:
            data = masks[i].data + locate(head, batch, masks[i].batch)
            first, end = keys, 0
            for start in range(0, keys, _SCAN):
                key = start + tl.arange(0, _SCAN)
                value = tl.load(data + key.to(tl.int64) * masks[i].column, key < keys, 0)
                dead = value.to(tl.float32) <= _DEAD if masks[i].fill is None else value == 0
                dead = dead | (key >= keys)
                first = tl.minimum(first, tl.min(tl.where(dead, keys, key)))
                end = tl.maximum(end, tl.max(tl.where(dead, 0, key + 1)))
            low, high = tl.maximum(low, first), tl.minimum(high, end)
    return tl.minimum(low, high), high


@triton.jit
def _hide(scores: tl.tensor, seen: tl.tensor, mask: tl.tuple) -> tl.tensor:
    return tl.where(seen, scores, mask.fill if mask.REPLACES else scores + mask.fill)


@triton.jit
def _apply(
    scores: tl.tensor,
    mask: tl.tuple,
    head: tl.tensor,
    batch: tl.tuple,
    first_query: tl.tensor,
    queries: tl.tensor,
    first_key: tl.tensor,
    keys: tl.tensor,
) -> tl.tensor:
    query = (first_query + tl.arange(0, scores.shape[0]))[:, None]
    key = (first_key + tl.arange(0, scores.shape[1]))[None, :]
    if mask.data is not None:
        data = mask.data + locate(head, batch, mask.batch)
        if mask.row is not None:
            data += tl.minimum(query, queries - 1).to(tl.int64) * mask.row
        value = tl.load(data + key.to(tl.int64) * mask.column, key < keys, 0)
        if mask.fill is None:
            scores += value.to(tl.float32)
        elif mask.causal is None:
            scores = _hide(scores, value != 0, mask)
        else:
            scores = _hide(scores, (value != 0) & (key - query <= mask.causal), mask)
    elif mask.causal is not None:
        crosses_diagonal = first_key + scores.shape[1] - 1 - first_query > mask.causal
        if crosses_diagonal:
            scores = _hide(scores, key - query <= mask.causal, mask)
    return scores


@triton.jit
def attention(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    masks: tl.tuple,
    MASKS: tl.constexpr,  # their number: Triton's `len` fails on records that hold None
    batch: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    TO_BASE_2: tl.constexpr,
    ZEROES_NAN: tl.constexpr,
    tile: tl.tuple,
) -> None:
    query_tiles = tl.cdiv(queries, tile.M)
    head = tl.program_id(0) // query_tiles
    # The last queries start first: under a causal mask they have the most keys.
    first_query = (query_tiles - 1 - tl.program_id(0) % query_tiles) * tile.M
    query = first_query + tl.arange(0, tile.M)
    q_data = q.data + locate(head, batch, q.batch)
    k_data = k.data + locate(head, batch, k.batch)
    v_data = v.data + locate(head, batch, v.batch)
    q_at, q_inside = _rows(q_data, q.row, query, queries, tile.HEAD, tile.HEAD_BLOCK)
    q_tile = rounded(tl.load(q_at, q_inside, 0.0), tile.TF32)

    last_query = tl.minimum(first_query + tile.M, queries) - 1
    low, high = _live_keys(masks, MASKS, head, batch, last_query, keys)
    key_tiles = tl.cdiv(keys, tile.N)
    first_tile = low // tile.N

    top = tl.full((tile.M,), _NEVER, tl.float32)
    weight = tl.zeros((tile.M,), tl.float32)
    total = tl.zeros((tile.M, tile.VALUE_BLOCK), tl.float32)
    # The first round visits the live tiles. The second goes on round the dead ones, if some row
    # met no live key: such a row's result depends on every score.
    start, stop = 0, tl.cdiv(high, tile.N) - first_tile
    for _ in range(2 if MASKS > 0 else 1):
        for step in range(start, stop):
            key_tile = first_tile + step
            first_key = tl.where(key_tile < key_tiles, key_tile, key_tile - key_tiles) * tile.N
            key = first_key + tl.arange(0, tile.N)
            k_at, k_inside = _rows(k_data, k.row, key, keys, tile.HEAD, tile.HEAD_BLOCK)
            k_tile = rounded(tl.load(k_at, k_inside, 0.0), tile.TF32)
            scores = dot(q_tile, tl.trans(k_tile), None, tile.TF32) * scale
            for i in tl.static_range(MASKS):
                scores = _apply(
                    scores, masks[i], head, batch, first_query, queries, first_key, keys
                )
            if first_key + tile.N > keys:
                scores = tl.where((key < keys)[None, :], scores, _NEVER)
            new_top = tl.maximum(top, tl.max(scores, 1))
            # Subtract before scaling: -3.4e38 times log2(e) would be -inf.
            level = tl.where(new_top == _NEVER, 0.0, new_top)
            shares = tl.exp2((scores - level[:, None]) * TO_BASE_2)
            decay = tl.exp2((top - level) * TO_BASE_2)
            top = new_top
            weight = weight * decay + tl.sum(shares, 1)
            v_at, v_inside = _rows(v_data, v.row, key, keys, tile.VALUE, tile.VALUE_BLOCK)
            v_tile = rounded(tl.load(v_at, v_inside, 0.0), tile.TF32)
            shares = rounded(shares.to(v_tile.dtype), tile.TF32)
            total = dot(shares, v_tile, total * decay[:, None], tile.TF32)
        starved = tl.max(((top <= _DEAD / 2) & (query < queries)).to(tl.int32))
        start, stop = stop, tl.where(starved != 0, key_tiles, stop)

    # A weight of 0 or NaN makes the row NaN, as it does in Softmax.
    total *= (1.0 / weight)[:, None]
    total = tl.where((weight > 0)[:, None] if ZEROES_NAN else keys > 0, total, 0.0)
    out_data = out.data + locate(head, batch, out.batch)
    out_at, out_inside = _rows(out_data, out.row, query, queries, tile.VALUE, tile.VALUE_BLOCK)
    tl.store(out_at, total.to(out.data.dtype.element_ty), out_inside)
