"""Attention's masks, for one *block* of a head: its first query, the queries and the keys."""

import triton
import triton.language as tl

from fuseline_kernels.cuda.kernels.indexing import locate
from fuseline_kernels.problems.attention import DEAD_SCORE

DEAD = tl.constexpr(DEAD_SCORE)
NEVER = tl.constexpr(float("-inf"))
_SCAN = tl.constexpr(512)


@triton.jit
def _reach(mask: tl.tuple, query: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """The first key that a causal mask hides from the query, within bounds."""
    return tl.minimum(tl.maximum(mask.causal.to(tl.int64) + query + 1, least), most).to(tl.int32)


@triton.jit
def _widen(first: tl.tensor, end: tl.tensor, key: tl.tensor, chosen: tl.tensor) -> tl.tuple:
    """Takes in the chosen keys, which come after all earlier ones."""
    first = tl.minimum(first, tl.min(tl.where(chosen, key, first)))
    return first, tl.max(tl.where(chosen, key + 1, end))


@triton.jit
def _survey_padding(mask: tl.tuple, data: tl.tensor, keys: tl.tensor) -> tl.tuple:
    low, high, clear_low, clear_high, clear_keys = keys, 0, keys, 0, 0
    for start in range(0, keys, _SCAN):
        key = start + tl.arange(0, _SCAN)
        value = tl.load(data + key.to(tl.int64) * mask.column, key < keys, 0)
        dead = value.to(tl.float32) <= DEAD if mask.fill is None else value == 0
        clear = (value == 0 if mask.fill is None else value != 0) & (key < keys)
        low, high = _widen(low, high, key, ~dead & (key < keys))
        clear_low, clear_high = _widen(clear_low, clear_high, key, clear)
        clear_keys += tl.sum(clear.to(tl.int32))
    return low, high, clear_low, tl.where(clear_keys == clear_high - clear_low, clear_high, 0)


@triton.jit
def survey_keys(
    masks: tl.tuple,
    MASKS: tl.constexpr,
    head: tl.tensor,
    batch: tl.tuple,
    block: tl.tuple,
    QUERIES: tl.constexpr,
) -> tl.tuple:
    """Two ranges of keys, as causality and key padding give them.

    Outside the first, all of the block's scores are dead. Inside the second, none is changed.
    """
    first_query, queries, keys = block
    low, high, clear_low, clear_high = 0, keys, 0, keys
    for i in tl.static_range(MASKS):
        if masks[i].causal is not None:
            clear_high = _reach(masks[i], first_query, 0, clear_high)
            if masks[i].KILLS:
                high = _reach(masks[i], tl.minimum(first_query + QUERIES, queries) - 1, 0, high)
        if masks[i].data is not None and masks[i].row is None:
            data = masks[i].data + locate(head, batch, masks[i].batch)
            first, end, clear_first, clear_end = _survey_padding(masks[i], data, keys)
            clear_low = tl.maximum(clear_low, clear_first)
            clear_high = tl.minimum(clear_high, clear_end)
            if masks[i].KILLS:
                low, high = tl.maximum(low, first), tl.minimum(high, end)
    return tl.minimum(low, high), high, clear_low, clear_high


@triton.jit
def _apply(
    scores: tl.tensor,
    mask: tl.tuple,
    head: tl.tensor,
    batch: tl.tuple,
    block: tl.tuple,
    first_key: tl.tensor,
) -> tl.tensor:
    first_query, queries, keys = block
    query, key = tl.arange(0, scores.shape[0])[:, None], tl.arange(0, scores.shape[1])[None, :]
    seen = tl.full(scores.shape, True, tl.int1)
    if mask.causal is not None:
        seen = key < query + _reach(
            mask, first_query - first_key, -scores.shape[0], scores.shape[1]
        )
    if mask.data is not None:
        data = mask.data + locate(head, batch, mask.batch) + first_key.to(tl.int64) * mask.column
        inside = key < keys - first_key
        if mask.row is None:
            value = tl.load(data + key.to(tl.int64) * mask.column, inside, 0)
        else:
            data += first_query.to(tl.int64) * mask.row
            at = query.to(tl.int64) * mask.row + key.to(tl.int64) * mask.column
            value = tl.load(data + at, inside & (query < queries - first_query), 0)
        if mask.fill is None:
            scores += value.to(tl.float32)
        else:
            seen &= value != 0
    if mask.fill is not None:
        scores = tl.where(seen, scores, mask.fill if mask.REPLACES else scores + mask.fill)
    return scores


@triton.jit
def apply_masks(
    scores: tl.tensor,
    masks: tl.tuple,
    MASKS: tl.constexpr,
    head: tl.tensor,
    batch: tl.tuple,
    block: tl.tuple,
    first_key: tl.tensor,
) -> tl.tensor:
    """In their order. Keys past the last then weigh nothing, whatever the masks made of them."""
    for i in tl.static_range(MASKS):
        scores = _apply(scores, masks[i], head, batch, block, first_key)
    return tl.where(tl.arange(0, scores.shape[1])[None, :] < block[2] - first_key, scores, NEVER)
