"""Attention for the new tokens of many sequences, over a cache that is updated in place."""

from dataclasses import dataclass

import numpy as np

from fuseline_kernels.extents import Extent
from fuseline_kernels.problems.problem import Problem, Weights
from fuseline_kernels.tensors import Array, Sizes, View

PAGE_TOKENS = 32
NO_SEQUENCE = -1
_VALUE_ALIGNMENT = 16  # the widest vector


def value_stride(value_size: int) -> int:
    return -(-value_size // _VALUE_ALIGNMENT) * _VALUE_ALIGNMENT


def page_elements(head_size: int, value_size: int) -> int:
    """One group's part of a page: keys as (head_size, tokens), then values as (tokens, stride)."""
    return PAGE_TOKENS * (head_size + value_stride(value_size))


@dataclass(frozen=True, kw_only=True)
class PagedAttention(Problem):
    """A row is one token. Its key and value are cached, and it attends to its sequence's keys.

    The last four inputs are:

    - the cache, (pages, groups, `page_elements`), which the kernel writes to;
    - the page table, int32 (sequences, pages of each);
    - each row's sequence, int32; a row with `NO_SEQUENCE` is padding, and gives zeros;
    - each row's position, int32.

    A kernel is fastest where the rows of a sequence are neighbours.
    """

    rows: Extent
    heads: int
    groups: int  # key-value heads; each is shared by a group of neighbouring query heads
    head_size: int
    value_size: int
    q: View  # over (rows, heads, head_size); output 0 is (rows, heads, value_size)
    k: View  # over (rows, groups, head_size)
    v: View  # over (rows, groups, value_size)
    scale: float
    window: int | None = None  # how many keys a row sees at most, its own included

    @property
    def cache(self) -> int:
        """The index of the cache among the inputs."""
        return len(self.inputs) - 4

    def updated_inputs(self) -> tuple[int, ...]:
        return (self.cache,)

    def compute(
        self, inputs: list[Array], weights: Weights, outputs: list[Array], sizes: Sizes
    ) -> None:
        cache, table, sequences, positions = inputs[self.cache :]
        q = self.q.over(inputs, (self.rows, self.heads, self.head_size), sizes).astype(float)
        k = self.k.over(inputs, (self.rows, self.groups, self.head_size), sizes)
        v = self.v.over(inputs, (self.rows, self.groups, self.value_size), sizes)
        keys, values = np.split(cache, [PAGE_TOKENS * self.head_size], axis=2)
        keys = keys.reshape(*cache.shape[:2], self.head_size, PAGE_TOKENS).swapaxes(2, 3)
        values = values.reshape(*cache.shape[:2], PAGE_TOKENS, -1)[..., : self.value_size]

        def at(row: int, position: Array) -> tuple[Array, slice, Array]:
            page, slot = np.divmod(position, PAGE_TOKENS)
            return table[sequences[row], page], slice(None), slot

        real = np.flatnonzero(sequences != NO_SEQUENCE).tolist()
        for row in real:
            keys[at(row, positions[row])], values[at(row, positions[row])] = k[row], v[row]
        out = outputs[0].reshape(len(q), self.groups, self.heads // self.groups, self.value_size)
        out[...] = 0
        for row in real:
            seen = at(row, np.arange(positions[row] + 1)[-(self.window or 0) :])
            queries = q[row].reshape(self.groups, -1, self.head_size)
            scores = self.scale * np.einsum("ghd,kgd->ghk", queries, keys[seen].astype(float))
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            shares /= shares.sum(-1, keepdims=True)
            out[row] = np.einsum("ghk,kgd->ghd", shares, values[seen].astype(float))
