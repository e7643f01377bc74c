"""Where each token goes when a batch's real tokens are laid end to end."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fuseline_kernels.problems.problem import Problem, Weights
from fuseline_kernels.tensors import Array, Sizes, Tensor

# The planes of output 0.
SOURCES, POSITIONS, SLOTS = range(3)


@dataclass(frozen=True, kw_only=True)
class Unpadding(Problem):
    """Input 0 is a mask of (batch, tokens). The tokens where it is not 0 are kept.

    A row is kept whole if its largest element is not 1, if one is negative or NaN, or if it hides
    one of `fixed_reads`.

    Output 0 has three planes. For each kept token, and then 0, `SOURCES` has its place in the
    flattened batch and `POSITIONS` its place in its row. For each token of the batch, `SLOTS` has
    its place among the kept ones; for a hidden one, that of its row's last.
    Output 1 is where each row starts among the kept tokens, and where the last ends.
    Output 2 is [kept tokens, 0], the shape of an empty tensor that tells other nodes their number.
    """

    fixed_reads: tuple[int, ...] = ()  # positions; a negative one counts from the end

    @classmethod
    def of(cls, mask: Tensor, fixed_reads: tuple[int, ...] = ()) -> Self:
        shapes = ((3, *mask.shape), (mask.shape[0] + 1,), (2,))
        outputs = tuple(Tensor(np.dtype(np.int64), shape) for shape in shapes)
        return cls(inputs=(mask,), outputs=outputs, fixed_reads=fixed_reads)

    def compute(
        self, inputs: list[Array], weights: Weights, outputs: list[Array], sizes: Sizes
    ) -> None:
        (mask,), (planes, starts, count) = inputs, outputs
        plain = (mask.max(1, initial=0) == 1) & (mask >= 0).all(1)
        if mask.size:
            plain &= mask[:, list(self.fixed_reads)].all(1)
        kept = (mask != 0) | ~plain[:, None]
        starts[...] = np.cumsum([0, *kept.sum(1)])
        count[...] = starts[-1], 0
        planes[...] = 0
        planes[SOURCES].flat[: starts[-1]] = np.flatnonzero(kept)
        planes[POSITIONS].flat[: starts[-1]] = kept.nonzero()[1]
        planes[SLOTS] = np.where(kept, kept.cumsum().reshape(kept.shape), starts[1:, None]) - 1
