"""Flash attention: an online softmax over tiles of keys."""

import triton
import triton.language as tl

from fuseline_kernels.cuda.kernels.gemm import dot, rounded
from fuseline_kernels.cuda.kernels.indexing import locate
from fuseline_kernels.cuda.kernels.masks import DEAD, NEVER, apply_masks, survey_keys

_CHUNK = tl.constexpr(16)


@triton.jit
def _rows(
    data: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The addresses of some rows of a matrix, and which of them exist."""
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = row < rows - first
    if WIDTH < BLOCK:
        inside = inside & (column < WIDTH)
    return data + first.to(tl.int64) * stride + (row.to(tl.int64) * stride + column), inside


@triton.jit
def _scores_in_chunks(q: tl.tuple, k: tl.tuple, tile: tl.tuple) -> tl.tensor:
    """Plain FMAs keep an operand's whole row in each thread's registers, so they take it in parts.

    Each operand is its data, its stride, the tile's first row, and its rows.
    """
    scores = tl.zeros((tile.M, tile.N), tl.float32)
    for start in range(0, tile.HEAD, _CHUNK):
        q_at, q_inside = _rows(q[0] + start, q[1], q[2], q[3], tile.M, _CHUNK, _CHUNK)
        k_at, k_inside = _rows(k[0] + start, k[1], k[2], k[3], tile.N, _CHUNK, _CHUNK)
        within = start + tl.arange(0, _CHUNK)[None, :] < tile.HEAD
        q_part, k_part = (
            tl.load(q_at, q_inside & within, 0.0),
            tl.load(k_at, k_inside & within, 0.0),
        )
        scores = dot(q_part, tl.trans(k_part), scores, tile)
    return scores


@triton.jit
def attention(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    masks: tl.tuple,
    MASKS: tl.constexpr,  # their number: Triton's `len` fails on records that hold None
    SKIPS: tl.constexpr,
    DENSE: tl.constexpr,
    batch: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    sequences: tl.tuple,
    PACKED: tl.constexpr,
    scale: tl.tensor,
    TO_BASE_2: tl.constexpr,
    ZEROES_NAN: tl.constexpr,
    tile: tl.tuple,
) -> None:
    query_tiles = tl.cdiv(queries, tile.M)
    head = tl.program_id(0) // query_tiles
    # The last queries start first: under a causal mask they have the most keys.
    first_query = (query_tiles - 1 - tl.program_id(0) % query_tiles) * tile.M
    if PACKED:
        # `queries` was a bound. The outermost batch axis is the row at which a sequence starts.
        ends = sequences.starts + head // sequences.heads
        first_row = tl.load(ends).to(tl.int32)
        head = first_row * sequences.heads + head % sequences.heads
        queries = tl.load(ends + 1).to(tl.int32) - first_row
        keys = queries
        if first_query >= queries:
            return
    query = first_query + tl.arange(0, tile.M)
    q_data = q.data + locate(head, batch, q.batch)
    k_data = k.data + locate(head, batch, k.batch)
    v_data = v.data + locate(head, batch, v.batch)
    q_at, q_inside = _rows(q_data, q.row, first_query, queries, tile.M, tile.HEAD, tile.HEAD_BLOCK)
    q_tile = rounded(tl.load(q_at, q_inside, 0.0), tile)

    block = first_query, queries, keys
    low, high, clear_low, clear_high = survey_keys(masks, MASKS, head, batch, block, tile.M)
    key_tiles = tl.cdiv(keys, tile.N)
    first_tile = tl.minimum(low, tl.maximum(keys - 1, 0)) // tile.N

    top = tl.full((tile.M,), NEVER, tl.float32)
    weight = tl.zeros((tile.M,), tl.float32)
    total = tl.zeros((tile.M, tile.VALUE_BLOCK), tl.float32)
    # The first round visits the live tiles. The second goes on round the dead ones, if some row
    # met no live key: such a row's result depends on every score.
    start, stop = 0, tl.maximum(tl.cdiv(high, tile.N) - first_tile, 1)
    tl.assume(start < stop)  # as in `multiply`
    for late in tl.static_range(2 if SKIPS else 1):
        # The second round is rare, and a pipeline there would cost the first one registers.
        for step in tl.range(start, stop, num_stages=1 if late else None):
            first_key = ((first_tile + step) % key_tiles if late else first_tile + step) * tile.N
            if tile.EXACT:
                q_rows, k_rows = (
                    (q_data, q.row, first_query, queries),
                    (k_data, k.row, first_key, keys),
                )
                scores = _scores_in_chunks(q_rows, k_rows, tile)
            else:
                k_at, k_inside = _rows(
                    k_data, k.row, first_key, keys, tile.N, tile.HEAD, tile.HEAD_BLOCK
                )
                k_tile = rounded(tl.load(k_at, k_inside, 0.0), tile)
                scores = dot(q_tile, tl.trans(k_tile), None, tile)
            scores *= scale
            if DENSE:  # noqa: SIM114 - without a branch, the masks' loads are pipelined too
                scores = apply_masks(scores, masks, MASKS, head, batch, block, first_key)
            elif (first_key < clear_low) | (first_key + tile.N > clear_high):
                scores = apply_masks(scores, masks, MASKS, head, batch, block, first_key)
            new_top = tl.maximum(top, tl.max(scores, 1))
            # Subtract before scaling: -3.4e38 times log2(e) would be -inf.
            level = tl.where(new_top == NEVER, 0.0, new_top)
            shares = tl.exp2((scores - level[:, None]) * TO_BASE_2)
            decay = tl.exp2((top - level) * TO_BASE_2)
            top = new_top
            weight = weight * decay + tl.sum(shares, 1)
            v_at, v_inside = _rows(
                v_data, v.row, first_key, keys, tile.N, tile.VALUE, tile.VALUE_BLOCK
            )
            v_tile = rounded(tl.load(v_at, v_inside, 0.0), tile)
            shares = rounded(shares.to(v_tile.dtype), tile)
            total = dot(shares, v_tile, total * decay[:, None], tile)
        starved = tl.max(((top <= DEAD / 2) & (query < queries)).to(tl.int32))
        start, stop = stop, tl.where(starved != 0, key_tiles, stop)

    # A weight of 0 or NaN makes the row NaN, as it does in Softmax.
    total *= (1.0 / weight)[:, None]
    total = tl.where((weight > 0)[:, None] if ZEROES_NAN else keys > 0, total, 0.0)
    out_data = out.data + locate(head, batch, out.batch)
    out_at, out_inside = _rows(
        out_data, out.row, first_query, queries, tile.M, tile.VALUE, tile.VALUE_BLOCK
    )
    tl.store(out_at, total.to(out.data.dtype.element_ty), out_inside)
