"""Steps of generation: prompts, single tokens and padding, in pages that lie in any order."""

from dataclasses import dataclass

import numpy as np

from benchmarks.conformance.cases import Case, floats
from fuseline_kernels.extents import symbol
from fuseline_kernels.problems.paged_attention import (
    NO_SEQUENCE,
    PAGE_TOKENS,
    PagedAttention,
    page_elements,
)
from fuseline_kernels.tensors import Tensor, View

ROWS, PAGES, SEQUENCES, WIDTH = map(symbol, ("rows", "pages", "sequences", "width"))

# For each sequence, how many tokens it has in the cache and how many are new; then the padding.
STEPS = [
    ([(0, 1)], 0),
    ([(290, 1), (31, 1), (32, 1), (3, 2)], 1),
    ([(5, 1), (20, 53), (131, 1), (0, 7)], 2),
]


def paged(heads, groups, head_size, value_size=None, window=None):
    """Q, K and V lie side by side in one tensor."""
    value_size = value_size or head_size
    starts = np.cumsum([0, heads * head_size, groups * head_size, groups * value_size]).tolist()
    q, k, v = (
        View(0, (starts[-1], size, 1), start)
        for start, size in zip(starts, (head_size, head_size, value_size), strict=False)
    )
    places = [Tensor(np.dtype(np.int32), s) for s in ((SEQUENCES, WIDTH), (ROWS,), (ROWS,))]
    cache = floats(PAGES, groups, page_elements(head_size, value_size))
    return PagedAttention(
        inputs=(floats(ROWS, starts[-1]), cache, *places),
        outputs=(floats(ROWS, heads, value_size),),
        **{"rows": ROWS, "heads": heads, "groups": groups, "q": q, "k": k, "v": v},
        head_size=head_size,
        value_size=value_size,
        scale=head_size**-0.5,
        window=window,
    )


def _sizes(number):
    lengths, padding = STEPS[number]
    width = max(map(sum, lengths)) // PAGE_TOKENS + 1
    rows = sum(new for _, new in lengths) + padding
    counts = {"rows": rows, "sequences": len(lengths), "width": width}
    return counts | {"pages": len(lengths) * width + 1, "step": number}


@dataclass(frozen=True)
class PagedCase(Case):
    def inputs(self, sizes):
        """The cache holds NaN wherever no token has been."""
        x, cache, table, sequences, positions = super().inputs(sizes)
        lengths, padding = STEPS[sizes["step"]]
        table.flat = np.random.default_rng(3).permutation(len(cache))[: table.size]
        owners = [n for n, (_, new) in enumerate(lengths) for _ in range(new)]
        sequences[:] = owners + [NO_SEQUENCE] * padding
        positions[:] = [past + n for past, new in lengths for n in range(new)] + [0] * padding
        keys, values = np.split(cache, [PAGE_TOKENS * self.problem.head_size], axis=2)
        keys = keys.reshape(*cache.shape[:2], -1, PAGE_TOKENS)
        values = values.reshape(*cache.shape[:2], PAGE_TOKENS, -1)
        for own, (past, _) in zip(table, lengths, strict=True):
            page, slot = np.divmod(np.arange(past, len(own) * PAGE_TOKENS), PAGE_TOKENS)
            keys[own[page], :, :, slot] = np.nan
            values[own[page], :, slot, : self.problem.value_size] = np.nan
        return [x, cache, table, sequences, positions]


def case(name, problem):
    return PagedCase(name, problem, tuple(map(_sizes, range(len(STEPS)))))


CASES = [
    case(f"paged-{name}", problem)
    for name, problem in {
        "grouped": paged(6, 2, 64),
        "ungrouped": paged(2, 2, 20, 9),
        "window": paged(4, 2, 8, window=37),
        "one-group": paged(71, 1, 8),
        "head-128": paged(4, 1, 128),
        "head-256": paged(2, 1, 256),
    }.items()
]
