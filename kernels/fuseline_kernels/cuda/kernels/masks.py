"""Attention's masks: what they do to a tile of scores, and which keys they hide from a block."""

from typing import NamedTuple

import triton
import triton.language as tl

from fuseline_kernels.cuda.kernels.indexing import locate

NEVER = tl.constexpr(float("-inf"))
INFINITY = tl.constexpr(float("inf"))
_SCAN = tl.constexpr(512)


class Block(NamedTuple):
    """One block's work: a tile of rows of one head, against a range of that head's keys.

    `GROUP` query heads share the keys, so row r is query r // GROUP of member r % GROUP.
    """

    head: tl.tensor  # a flat index into `batch`
    batch: tl.tuple
    first_row: tl.tensor
    rows: tl.tensor  # of the whole head
    first_key: tl.tensor  # where a tile starts
    end_key: tl.tensor
    GROUP: tl.constexpr


@triton.jit
def _reach(mask: tl.tuple, query: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """The first key that a causal mask hides from the query, within bounds."""
    return tl.minimum(tl.maximum(mask.causal.to(tl.int64) + query + 1, least), most).to(tl.int32)


@triton.jit
def _widen(span: tl.tuple, key: tl.tensor, chosen: tl.tensor) -> tl.tuple:
    """In each lane, the first chosen key so far and the one past the last."""
    return tl.where(chosen, tl.minimum(span[0], key), span[0]), tl.where(chosen, key + 1, span[1])


@triton.jit
def _survey_padding(mask: tl.tuple, block: Block, HIDDEN: tl.constexpr) -> tl.tuple:
    """The two ranges of `survey_keys`, the most that a hidden key gains, and that any key does."""
    data = mask.data + locate(block.head, block.batch, mask.batch)
    clear_keys = tl.zeros((_SCAN,), tl.int32)
    live = clear_keys + block.end_key, clear_keys
    clear = live
    ceiling, rise = tl.full((_SCAN,), NEVER, tl.float32), tl.zeros((_SCAN,), tl.float32)
    for start in range(block.first_key, block.end_key, _SCAN):
        key = start + tl.arange(0, _SCAN)
        inside = key < block.end_key
        value = tl.load(data + key.to(tl.int64) * mask.column, inside, 0)
        if mask.fill is None:
            gain, unchanged = value.to(tl.float32), inside & (value == 0)
            rise = tl.maximum(rise, tl.where(gain == gain, gain, INFINITY))
        else:
            gain, unchanged = tl.where(value == 0, mask.fill, 0.0), value != 0
        ceiling = tl.maximum(ceiling, tl.where(inside & (gain <= HIDDEN), gain, NEVER))
        live = _widen(live, key, inside & ~(gain <= HIDDEN))
        clear = _widen(clear, key, unchanged)
        clear_keys += unchanged.to(tl.int32)
    clear_low, clear_high = tl.min(clear[0]), tl.max(clear[1])
    clear_high = tl.where(tl.sum(clear_keys) == clear_high - clear_low, clear_high, 0)
    return tl.min(live[0]), tl.max(live[1]), clear_low, clear_high, tl.max(ceiling), tl.max(rise)


@triton.jit
def survey_keys(masking: tl.tuple, block: Block, ROWS: tl.constexpr) -> tl.tuple:
    """Two ranges of the block's keys, as causality and key padding give them, and a ceiling.

    Inside the second range, no score is changed. Outside the first, every score is hidden: the
    masks leave no more of it than its magnitude plus the ceiling.
    """
    first_query = block.first_row // block.GROUP
    last_query = (tl.minimum(block.first_row + ROWS, block.rows) - 1) // block.GROUP
    low, high = block.first_key, block.end_key
    clear_low, clear_high = low, high
    ceiling, rises = tl.full((), NEVER, tl.float32), 0.0
    for i in tl.static_range(masking.COUNT):
        if masking.masks[i].causal is not None:
            clear_high = _reach(masking.masks[i], first_query, 0, clear_high)
            if masking.masks[i].HIDES:
                high = _reach(masking.masks[i], last_query, 0, high)
        if masking.masks[i].REPLACES or masking.masks[i].causal is not None:  # noqa: SIM102
            if masking.masks[i].HIDES:
                ceiling = tl.maximum(ceiling, masking.masks[i].fill)
        if masking.masks[i].data is not None and masking.masks[i].row is None:
            found = _survey_padding(masking.masks[i], block, masking.HIDDEN)
            first, end, clear_first, clear_end, highest, rise = found
            clear_low = tl.maximum(clear_low, clear_first)
            clear_high = tl.minimum(clear_high, clear_end)
            rises += rise
            if masking.masks[i].HIDES:
                low, high = tl.maximum(low, first), tl.minimum(high, end)
                ceiling = tl.maximum(ceiling, highest)
    return tl.minimum(low, high), high, clear_low, clear_high, ceiling + rises


@triton.jit
def _apply(scores: tl.tensor, mask: tl.tuple, block: Block, first_key: tl.tensor) -> tl.tensor:
    """Applies one mask. Queries and keys are counted from the tile's corner."""
    row, key = tl.arange(0, scores.shape[0])[:, None], tl.arange(0, scores.shape[1])[None, :]
    first_query = block.first_row // block.GROUP
    query = (block.first_row % block.GROUP + row) // block.GROUP
    seen = tl.full(scores.shape, True, tl.int1)
    if mask.causal is not None:
        seen = key < query + _reach(
            mask, first_query - first_key, -scores.shape[0], scores.shape[1]
        )
    if mask.data is not None:
        data = mask.data + locate(block.head, block.batch, mask.batch)
        data += first_key.to(tl.int64) * mask.column
        inside = key < block.end_key - first_key
        if mask.row is None:
            value = tl.load(data + key.to(tl.int64) * mask.column, inside, 0)
        else:
            data += first_query.to(tl.int64) * mask.row
            at = query.to(tl.int64) * mask.row + key.to(tl.int64) * mask.column
            # Rows past the last see every key, so they never ask for the hidden tiles.
            inside &= row < block.rows - block.first_row
            value = tl.load(data + at, inside, 0 if mask.fill is None else 1)
        if mask.fill is None:
            scores += value.to(tl.float32)
        else:
            seen &= value != 0
    if mask.fill is not None:
        scores = tl.where(seen, scores, mask.fill if mask.REPLACES else scores + mask.fill)
    return scores


@triton.jit
def apply_masks(
    scores: tl.tensor, masking: tl.tuple, block: Block, first_key: tl.tensor
) -> tl.tensor:
    """Applies the masks in order, and then sets the scores past the last key to -inf."""
    for i in tl.static_range(masking.COUNT):
        scores = _apply(scores, masking.masks[i], block, first_key)
    inside = tl.arange(0, scores.shape[1])[None, :] < block.end_key - first_key
    return tl.where(inside, scores, NEVER)
