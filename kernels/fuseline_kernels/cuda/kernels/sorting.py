"""A stable counting sort of pairs by their expert. Each block takes one *run* of the pairs.

Bin `EXPERTS`, after all others, takes the pairs whose index names no expert.
"""

import triton
import triton.language as tl

_STEP = tl.constexpr(128)  # pairs at a time
_COUNTS_AT_ONCE = tl.constexpr(2048)


@triton.jit
def _bounds(runs: tl.tuple, run: tl.tensor) -> tl.tuple:
    first = run * runs.length
    return first, first + tl.minimum(runs.length, runs.pairs - first)


@triton.jit
def _bins(runs: tl.tuple, pair: tl.tensor, end: tl.tensor) -> tl.tensor:
    index = tl.load(runs.indices + pair, pair < end, -1)
    return tl.where((index >= 0) & (index < runs.EXPERTS), index, runs.EXPERTS).to(tl.int32)


@triton.jit
def _count(runs: tl.tuple, run: tl.tensor) -> tl.tensor:
    first, end = _bounds(runs, run)
    counts = tl.zeros((runs.BINS,), tl.int32)
    for start in range(first, end, _STEP):
        counts += tl.histogram(_bins(runs, start + tl.arange(0, _STEP), end), runs.BINS)
    return counts


@triton.jit
def count_pairs(runs: tl.tuple, counts: tl.tensor) -> None:
    """For each run but the last, so that few pairs need no launch of this."""
    run = tl.program_id(0)
    tl.store(counts + run * runs.BINS + tl.arange(0, runs.BINS), _count(runs, run))


@triton.jit
def place_pairs(runs: tl.tuple, counts: tl.tensor, order: tl.tensor, spans: tl.tensor) -> None:
    """Lists the pairs in `order`. Each expert's part of it is in `spans`."""
    run, last_run = tl.program_id(0), tl.num_programs(0) - 1
    each = tl.arange(0, runs.BINS)
    sizes, earlier = _count(runs, last_run), tl.zeros((runs.BINS,), tl.int32)
    for start in range(0, last_run, _COUNTS_AT_ONCE // runs.BINS):
        other = start + tl.arange(0, _COUNTS_AT_ONCE // runs.BINS)[:, None]
        counted = tl.load(counts + other * runs.BINS + each[None, :], other < last_run, 0)
        sizes += tl.sum(counted, 0)
        earlier += tl.sum(tl.where(other < run, counted, 0), 0)
    ends = tl.cumsum(sizes, 0)
    if run == 0:
        tl.store(spans + 2 * each, ends - sizes, each < runs.EXPERTS)
        tl.store(spans + 2 * each + 1, ends, each < runs.EXPERTS)

    free = ends - sizes + earlier  # each bin's next place
    first, end = _bounds(runs, run)
    lane = tl.arange(0, _STEP)
    for start in range(first, end, _STEP):
        bins = _bins(runs, start + lane, end)
        ahead = (bins[:, None] == bins[None, :]) & (lane[:, None] < lane[None, :])
        place = tl.gather(free, bins, 0) + tl.sum(ahead.to(tl.int32), 0)
        tl.store(order + place, start + lane, bins < runs.EXPERTS)
        free += tl.histogram(bins, runs.BINS)
