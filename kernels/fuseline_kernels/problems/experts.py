"""A mixture of experts: choosing each row's experts, and running them."""

from dataclasses import dataclass

import numpy as np

from fuseline_kernels.extents import Extent
from fuseline_kernels.problems.functions import FUNCTIONS, Activation
from fuseline_kernels.problems.problem import Problem, Weights
from fuseline_kernels.problems.weight_formats import WeightFormat
from fuseline_kernels.tensors import Array, Sizes


@dataclass(frozen=True, kw_only=True)
class Routing(Problem):
    """The `chosen` largest of softmax(x @ weight + bias) for each dense row of input 0.

    Output 0 holds their shares and output 1 their int64 indices, largest first; of equal shares
    the lower index wins. It computes in full fp32 at every precision.
    """

    rows: Extent
    depth: int
    experts: int
    chosen: int
    has_bias: bool = False
    renormalised: bool = False  # a row's chosen shares are scaled to sum to 1

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {"weight": (self.depth, self.experts)}
        return shapes | ({"bias": (self.experts,)} if self.has_bias else {})

    def compute(
        self, inputs: list[Array], weights: Weights, outputs: list[Array], sizes: Sizes
    ) -> None:
        x = inputs[0].reshape(-1, self.depth).astype(float)
        logits = x @ weights["weight"] + weights.get("bias", 0)
        shares = np.exp(logits - logits.max(-1, keepdims=True))
        indices = np.argsort(-shares, kind="stable")[:, : self.chosen]
        best = np.take_along_axis(shares, indices, -1)
        best /= (best if self.renormalised else shares).sum(-1, keepdims=True)
        for output, result in zip(outputs, (best, indices), strict=True):
            output[...] = result.reshape(output.shape)


@dataclass(frozen=True, kw_only=True)
class Experts(Problem):
    """Each row's sum, in the order chosen, of share * (activation(x gate) * (x up)) down.

    The inputs are dense: x, then the shares and the indices, as `Routing` writes them.
    """

    rows: Extent
    depth: int
    hidden: int
    width: int
    experts: int
    chosen: int
    activation: Activation
    weight_format: WeightFormat = "fp32"

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        inward = (self.experts, self.depth, self.hidden)
        return {"gate": inward, "up": inward, "down": (self.experts, self.hidden, self.width)}

    def compute(
        self, inputs: list[Array], weights: Weights, outputs: list[Array], sizes: Sizes
    ) -> None:
        x = inputs[0].reshape(-1, self.depth).astype(float)
        shares, indices = (array.reshape(-1, self.chosen) for array in inputs[1:3])
        total = np.zeros((len(x), self.width))
        for expert in range(self.experts):
            gate, up, down = (weights[name][expert] for name in ("gate", "up", "down"))
            rows, ranks = np.nonzero(indices == expert)
            result = (FUNCTIONS[self.activation](x[rows] @ gate) * (x[rows] @ up)) @ down
            np.add.at(total, rows, shares[rows, ranks, None].astype(float) * result)
        outputs[0][...] = total.reshape(outputs[0].shape)
