"""LayerNorm and RMSNorm over rows, with the residual sum in front of them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fuseline_kernels.extents import Extent
from fuseline_kernels.problems.elementwise import Elementwise
from fuseline_kernels.problems.problem import Problem, Weights
from fuseline_kernels.tensors import Array, Sizes


@dataclass(frozen=True, kw_only=True)
class Norm(Problem):
    """Normalises the dense rows of input 0, plus those of input 1 if `residual_rows` is given.

    The residual repeats after `residual_rows` rows, as position embeddings do over a batch. With
    `saves_sum`, output 1 is what was normalised. Each tensor may have its own float type.
    """

    rows: Extent
    width: int
    centred: bool  # LayerNorm; RMSNorm otherwise
    epsilon: float
    has_bias: bool = False
    residual_rows: Extent | None = None
    saves_sum: bool = False
    # What reads output 0. At a reduced precision, products want it narrow and all else in fp32.
    read_by: Literal["products", "others", "both"] = "products"
    # If given, it computes the rows from the inputs, and there is no residual.
    source: Elementwise | None = None

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(["scale", "bias"] if self.has_bias else ["scale"], (self.width,))

    def compute(
        self, inputs: list[Array], weights: Weights, outputs: list[Array], sizes: Sizes
    ) -> None:
        if self.source:
            inputs = self.source.reference(inputs, {}, sizes)
        x = inputs[0].reshape(-1, self.width).astype(np.float32)
        if self.residual_rows is not None:
            x = x + np.resize(inputs[1], x.shape).astype(np.float32)
        if self.saves_sum:
            outputs[1][...] = x.reshape(outputs[1].shape)
        x = x.astype(float)
        if self.centred:
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon)
        outputs[0][...] = (x * weights["scale"] + weights.get("bias", 0)).reshape(outputs[0].shape)
