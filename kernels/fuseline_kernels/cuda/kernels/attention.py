"""Flash attention: an online softmax over tiles of keys.

For each row it keeps the `top` score so far, the `weight` that sums the exponentials below that,
and the `total` of the values so weighted. Blocks that split a head's keys leave these three in
`partials`, and `join_keys` merges them.

Probabilities can be rounded only once their row's weight is known, so with a grid for them a block
goes over its keys twice: for the weights, and then for the totals.
"""

import triton
import triton.language as tl

from fuseline_kernels.cuda.kernels.gemm import awaited, dot, rounded
from fuseline_kernels.cuda.kernels.heads import find_head, load_keys, query_tile, row_starts
from fuseline_kernels.cuda.kernels.masks import INFINITY, NEVER, Block, apply_masks, survey_keys
from fuseline_kernels.cuda.kernels.rounding import steps_on_grid
from fuseline_kernels.problems.attention import DEAD_SCORE

_DEAD = tl.constexpr(DEAD_SCORE)
_VANISHING = tl.constexpr(110.0)  # in fp32, the exponential of minus this is 0
_ROUNDING = tl.constexpr(2.0**-7)  # more than rounding can add to a score, as a part of its bound


@triton.jit
def _scores_in_chunks(
    q: tl.tuple, k: tl.tuple, k_head: tl.tensor, block: Block, first_key: tl.tensor, tile: tl.tuple
) -> tl.tensor:
    """Q Kt in chunks, since without tensor cores a thread holds an operand's row in registers."""
    scores = tl.zeros((tile.M, tile.N), tl.float32)
    for start in range(0, q.WIDTH, tile.CHUNK):
        q_at, q_inside = query_tile(q, block, start, tile.M, tile.CHUNK)
        k_part = load_keys(k, k_head, block, first_key, start, tile.CHUNK, tile)
        scores = dot(tl.load(q_at, q_inside, 0.0), tl.trans(k_part), scores, tile)
    return scores


@triton.jit
def _scores(
    q: tl.tuple,
    q_tile: tl.tensor,
    k: tl.tuple,
    k_head: tl.tensor,
    block: Block,
    first_key: tl.tensor,
    masking: tl.tuple,
    clear: tl.tuple,
    softmax: tl.tuple,
    tile: tl.tuple,
) -> tl.tensor:
    """One tile, scaled and masked. No mask touches the keys in the range `clear`."""
    if tile.CHUNK is not None:
        scores = _scores_in_chunks(q, k, k_head, block, first_key, tile)
    else:
        k_tile = load_keys(k, k_head, block, first_key, 0, tile.HEAD, tile)
        scores = dot(q_tile, tl.trans(k_tile), None, tile)
    if softmax.score_grid is not None:
        scores = steps_on_grid(scores, softmax.score_grid) * softmax.score_grid.scale
    scores *= softmax.scale
    if masking.DENSE:  # noqa: SIM114 - without a branch, the masks' loads are pipelined too
        scores = apply_masks(scores, masking, block, first_key)
    elif (first_key < clear[0]) | (first_key + tile.N > clear[1]):
        scores = apply_masks(scores, masking, block, first_key)
    return scores


@triton.jit
def _first_key(tiles: tl.tuple, step: tl.tensor, tile: tl.tuple) -> tl.tensor:
    """Steps go from the block's first live tile to its last tile, then on from its first."""
    first, live, count = tiles
    return (first + (live - first + step) % count) * tile.N


@triton.jit
def _score_bound(
    q: tl.tuple,
    k: tl.tuple,
    k_head: tl.tensor,
    block: Block,
    tiles: tl.tuple,
    start: tl.tensor,
    tile: tl.tuple,
) -> tl.tensor:
    """An upper bound on the products of the block's queries with the keys from step `start` on."""
    largest = tl.zeros((tile.N, tile.HEAD), tl.float32)
    for step in tl.range(start, tiles[2], num_stages=2):
        keys = load_keys(k, k_head, block, _first_key(tiles, step, tile), 0, tile.HEAD, tile)
        largest = tl.maximum(largest, tl.abs(keys.to(tl.float32)), tl.PropagateNan.ALL)
    q_at, q_inside = query_tile(q, block, 0, tile.M, tile.HEAD)
    lengths = tl.sum(tl.abs(tl.load(q_at, q_inside, 0.0).to(tl.float32)), 1)
    return tl.max(lengths) * tl.max(tl.where(largest == largest, largest, INFINITY))


@triton.jit
def _decay(score: tl.tensor, top: tl.tensor, softmax: tl.tuple) -> tl.tensor:
    # Subtract before scaling: -3.4e38 times log2(e) would be -inf.
    return tl.exp2((score - tl.where(top == NEVER, 0.0, top)) * softmax.TO_BASE_2)


@triton.jit
def _mean(total: tl.tensor, weight: tl.tensor, softmax: tl.tuple) -> tl.tensor:
    """A weight of 0 or NaN makes the row NaN, as it does in Softmax."""
    mean = total * (1.0 / weight)
    return tl.where(weight > 0, mean, 0.0) if softmax.ZEROES_NAN else mean


@triton.jit
def attention(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    keys: tl.tensor,
    masking: tl.tuple,
    sequences: tl.tuple,
    PACKED: tl.constexpr,  # Triton can't compare a record with None
    SPLITS: tl.constexpr,
    out: tl.tuple,
    partials: tl.tuple,
    batch: tl.tuple,
    rows: tl.tensor,
    softmax: tl.tuple,
    tile: tl.tuple,
) -> None:
    row_tiles = tl.cdiv(rows, tile.M)
    head = tl.program_id(0) // row_tiles
    # The last queries start first: under a causal mask they have the most keys.
    first_row = (row_tiles - 1 - tl.program_id(0) % row_tiles) * tile.M
    if PACKED:
        # `rows` was a bound. The outermost batch axis is the token at which a sequence starts.
        ends = sequences.starts + head // sequences.heads
        first_token = tl.load(ends).to(tl.int32)
        head = first_token * sequences.heads + head % sequences.heads
        keys = tl.load(ends + 1).to(tl.int32) - first_token
        rows = keys * tile.GROUP
        if first_row >= rows:
            return
    first_tile, end_tile = tl.full((), 0, tl.int32), tl.cdiv(keys, tile.N)
    end_key = keys
    if SPLITS:
        split, every_tile = tl.program_id(1), end_tile.to(tl.int64)
        first_tile = (every_tile * split // partials.splits).to(tl.int32)
        end_tile = (every_tile * (split + 1) // partials.splits).to(tl.int32)
        end_key = tl.minimum(end_tile * tile.N, keys)
    block = Block(head, batch, first_row, rows, first_tile * tile.N, end_key, tile.GROUP)
    if keys == 0:
        zeros_at, zeros_inside = query_tile(out, block, 0, tile.M, tile.VALUE)
        tl.store(zeros_at, 0.0, zeros_inside)
        return
    k_head, v_head = find_head(k, block), find_head(v, block)
    q_at, q_inside = query_tile(q, block, 0, tile.M, tile.HEAD)
    q_tile = rounded(tl.load(q_at, q_inside, 0.0), tile)

    low, high, clear_low, clear_high, ceiling = survey_keys(masking, block, tile.M)
    clear = clear_low, clear_high
    live_tile = tl.maximum(tl.minimum(low // tile.N, end_tile - 1), first_tile)
    tiles = first_tile, live_tile, end_tile - first_tile

    top = tl.full((tile.M,), NEVER, tl.float32)
    weight = tl.zeros((tile.M,), tl.float32)
    total = tl.zeros((tile.M, tile.VALUE), tl.float32)
    # The first round visits the live tiles, and the second the hidden ones, if they could matter.
    start, stop = 0, tl.maximum(tl.cdiv(high, tile.N) - live_tile, 1)
    tl.assume(start < stop)  # see `own_steps` in gemm.py
    for late in tl.static_range(2 if masking.SKIPS else 1):
        if late:
            # A row that met no live key depends on every score.
            lowest = tl.min(top)
            matter = lowest <= _DEAD / 2
            if masking.HIDDEN > _DEAD:  # noqa: SIM102 - this one is decided at compile time
                # A large score can outweigh a mild mask value, such as -10000.
                if ~(ceiling <= _DEAD) & (stop < tiles[2]):
                    bound = _score_bound(q, k, k_head, block, tiles, stop, tile)
                    if softmax.score_grid is not None:
                        bound += softmax.score_grid.scale
                    bound *= tl.abs(softmax.scale)
                    highest = ceiling + bound + (tl.abs(ceiling) + bound) * _ROUNDING
                    matter = ~(highest < lowest - _VANISHING)
            start, stop = stop, tl.where(matter, tiles[2], stop)
        # The second round is rare, and a pipeline there would cost the first one registers.
        for step in tl.range(start, stop, num_stages=1 if late else None):
            first_key = _first_key(tiles, step, tile) if late else (live_tile + step) * tile.N
            scores = _scores(q, q_tile, k, k_head, block, first_key, masking, clear, softmax, tile)
            new_top = tl.maximum(top, tl.max(scores, 1))
            shares, decay = _decay(scores, new_top[:, None], softmax), _decay(top, new_top, softmax)
            top, weight = new_top, weight * decay + tl.sum(shares, 1)
            if softmax.probability_grid is None:
                v_tile = load_keys(v, v_head, block, first_key, 0, tile.VALUE, tile)
                shares = rounded(shares.to(v_tile.dtype), tile)
                total = dot(shares, v_tile, total * decay[:, None], tile)

    if softmax.probability_grid is not None:
        for step in range(tl.maximum(stop, 1)):
            first_key = _first_key(tiles, step, tile)
            scores = _scores(q, q_tile, k, k_head, block, first_key, masking, clear, softmax, tile)
            shares = _mean(_decay(scores, top[:, None], softmax), weight[:, None], softmax)
            steps = steps_on_grid(shares, softmax.probability_grid)  # exact in any type
            v_tile = load_keys(v, v_head, block, first_key, 0, tile.VALUE, tile)
            total = awaited(dot(steps.to(v_tile.dtype), v_tile, total, tile), tile)

    if SPLITS:  # noqa: SIM102 - this one is decided at compile time
        if partials.splits > 1:
            row = first_row + tl.arange(0, tile.M)
            part = (head * rows + row) * partials.splits + split
            tl.store(partials.tops + part, top, row < rows)
            tl.store(partials.weights + part, weight, row < rows)
            at = part[:, None] * tile.VALUE + tl.arange(0, tile.VALUE)[None, :]
            tl.store(partials.totals + at, total, (row < rows)[:, None])
            return
    out_at, out_inside = query_tile(out, block, 0, tile.M, tile.VALUE)
    if softmax.probability_grid is None:
        mean = _mean(total, weight[:, None], softmax)
    else:
        mean = total * softmax.probability_grid.scale
    tl.store(out_at, mean.to(out.data.dtype.element_ty), out_inside)


@triton.jit
def join_keys(
    MOST_SPLITS: tl.constexpr,
    out: tl.tuple,
    partials: tl.tuple,
    batch: tl.tuple,
    rows: tl.tensor,
    softmax: tl.tuple,
    tile: tl.tuple,
) -> None:
    """One block for each row of each head. The splits are summed in a fixed order."""
    split, column = tl.arange(0, MOST_SPLITS), tl.arange(0, tile.VALUE)
    part, exists = tl.program_id(0) * partials.splits + split, split < partials.splits
    tops = tl.load(partials.tops + part, exists, NEVER)
    decay = _decay(tops, tl.max(tops), softmax)
    weight = tl.sum(tl.load(partials.weights + part, exists, 0.0) * decay)
    at = part[:, None] * tile.VALUE + column[None, :]
    total = tl.sum(tl.load(partials.totals + at, exists[:, None], 0.0) * decay[:, None], 0)
    start = row_starts(out, tl.program_id(0) // rows, batch, tl.program_id(0) % rows, tile.GROUP)
    mean = _mean(total, weight, softmax)
    tl.store(start + column, mean.to(out.data.dtype.element_ty), column < out.WIDTH)
