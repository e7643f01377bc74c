"""Rotary position embedding."""

from dataclasses import dataclass

import numpy as np

from fuseline_kernels.extents import Shape
from fuseline_kernels.problems.problem import Problem, Weights
from fuseline_kernels.tensors import Array, Sizes, View


def rotated(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    """`x` is (..., head), and the tables are (..., 2, pairs)."""
    x, cos, sin = (each.astype(float) for each in (x, cos, sin))
    pair = np.arange(cos.shape[-1])
    a, b = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(pair))
    out = x.copy()
    out[..., a] = x[..., a] * cos[..., 0, :] - x[..., b] * sin[..., 0, :]
    out[..., b] = x[..., b] * cos[..., 1, :] + x[..., a] * sin[..., 1, :]
    return out


@dataclass(frozen=True, kw_only=True)
class Rotary(Problem):
    """Rotates `pairs` pairs (a, b) of each head to (a cos0 - b sin0, b cos1 + a sin1).

    Pair p is elements p and p + pairs, or 2p and 2p + 1 if `interleaved`. The rest of the head is
    copied. Where both members of a pair share a table entry, that axis has stride 0.
    """

    batch: Shape  # positions and heads are among these axes
    head_size: int
    pairs: int
    interleaved: bool
    x: View  # over (*batch, head_size), with stride 1 along the head; so is `out`
    cos: View  # over (*batch, 2, pairs); so is `sin`
    sin: View
    out: View

    def compute(
        self, inputs: list[Array], weights: Weights, outputs: list[Array], sizes: Sizes
    ) -> None:
        heads, tables = (*self.batch, self.head_size), (*self.batch, 2, self.pairs)
        cos, sin = (view.over(inputs, tables, sizes) for view in (self.cos, self.sin))
        x = self.x.over(inputs, heads, sizes)
        self.out.over(outputs, heads, sizes)[...] = rotated(x, cos, sin, self.interleaved)
