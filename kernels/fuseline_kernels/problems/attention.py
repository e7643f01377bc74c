"""softmax(scale * Q Kt, masked) V."""

from dataclasses import dataclass

import numpy as np

from fuseline_kernels.extents import Extent, Shape, evaluate
from fuseline_kernels.problems.problem import Problem, Weights
from fuseline_kernels.problems.quantisation import Grid
from fuseline_kernels.tensors import Array, Sizes, View

# A score that masks push to this or below weighs exactly 0 beside any ordinary score. A kernel
# may skip a tile of such scores, provided that each of its rows has a live key elsewhere.
DEAD_SCORE = -1e9


@dataclass(frozen=True)
class Bias:
    """Adds a float tensor to the scores. Key padding is a bias with stride 0 along the queries."""

    values: View  # over (*batch, queries, keys)


@dataclass(frozen=True)
class Hide:
    """Adds `fill` to hidden scores, or with `replaces` sets them to it.

    Query i sees key j where `keep` is true and j <= i + causal_offset; either may be absent.
    """

    keep: View | None  # booleans over (*batch, queries, keys)
    causal_offset: Extent | None
    fill: float
    replaces: bool = False


@dataclass(frozen=True)
class Sequences:
    """The queries, which are also the keys, are sequences laid end to end. None attends to another.

    Input `slot` holds int64 rows: where each of `count` sequences starts, and where the last ends.
    """

    slot: int
    count: Extent
    longest: Extent  # no sequence is longer


@dataclass(frozen=True, kw_only=True)
class Attention(Problem):
    """Heads, groups of heads and windows are all batch axes; a shared key head has stride 0.

    The masks apply in order, in fp32, because their rounding decides what a row with no live key
    gives: equal weights under -3.4e38, and NaN under -inf.
    """

    batch: Shape
    queries: Extent
    keys: Extent
    head_size: int
    value_size: int
    q: View  # over (*batch, queries, head_size); all four have stride 1 along their last axis
    k: View  # over (*batch, keys, head_size)
    v: View  # over (*batch, keys, value_size)
    out: View  # over (*batch, queries, value_size), covering output 0
    scale: float
    masks: tuple[Bias | Hide, ...] = ()
    zeroes_nan: bool = False  # a row whose Softmax is NaN gets weights of 0
    sequences: Sequences | None = None
    # A statically quantised file rounds Q Kt, before the scale, and the result of Softmax.
    score_grid: Grid | None = None
    probability_grid: Grid | None = None

    def compute(
        self, inputs: list[Array], weights: Weights, outputs: list[Array], sizes: Sizes
    ) -> None:
        def read(view: View, *matrix: Extent) -> Array:
            return view.over(inputs, (*self.batch, *matrix), sizes).astype(float)

        q, k = read(self.q, self.queries, self.head_size), read(self.k, self.keys, self.head_size)
        products = q @ k.swapaxes(-1, -2)
        if self.score_grid:
            products = self.score_grid.rounded(products)
        scores = (self.scale * products).astype(np.float32)
        with np.errstate(all="ignore"):
            for mask in self.masks:
                if isinstance(mask, Bias):
                    scores += read(mask.values, self.queries, self.keys).astype(np.float32)
                    continue
                seen = np.ones(scores.shape, bool)
                if mask.keep is not None:
                    seen &= read(mask.keep, self.queries, self.keys) != 0
                if mask.causal_offset is not None:
                    seen = np.tril(seen, evaluate(mask.causal_offset, sizes))
                fill = np.float32(mask.fill)
                scores = np.where(seen, scores, fill if mask.replaces else scores + fill)
            if self.sequences:
                rows = np.arange(scores.shape[-1])
                owner = np.searchsorted(inputs[self.sequences.slot], rows, side="right")
                scores = np.where(owner[:, None] == owner, scores, -np.inf)
            shares = np.exp(scores.astype(float) - scores.max(-1, keepdims=True, initial=-np.inf))
            shares /= shares.sum(-1, keepdims=True)
        if self.zeroes_nan:
            shares[np.isnan(shares)] = 0
        if self.probability_grid:
            shares = self.probability_grid.rounded(shares)
        out = self.out.over(outputs, (*self.batch, self.queries, self.value_size), sizes)
        out[...] = shares @ read(self.v, self.keys, self.value_size)
