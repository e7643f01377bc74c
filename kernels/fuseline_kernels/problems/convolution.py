"""A two-dimensional convolution with its epilogue."""

from dataclasses import dataclass

import numpy as np

from fuseline_kernels.problems.functions import FUNCTIONS, Activation
from fuseline_kernels.problems.problem import Problem, Weights
from fuseline_kernels.tensors import Array, Sizes


@dataclass(frozen=True, kw_only=True)
class Convolution(Problem):
    """activation(conv(input 0) + bias + input 1), all NCHW; input 1, the residual, is optional."""

    channels: int
    filters: int
    window: tuple[int, int]
    strides: tuple[int, int] = (1, 1)
    dilations: tuple[int, int] = (1, 1)
    pads: tuple[int, int, int, int] = (0, 0, 0, 0)  # top, left, bottom, right
    activation: Activation = "identity"

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"weight": (self.filters, self.channels, *self.window), "bias": (self.filters,)}

    def compute(
        self, inputs: list[Array], weights: Weights, outputs: list[Array], sizes: Sizes
    ) -> None:
        x = np.pad(inputs[0].astype(float), [(0, 0), (0, 0), self.pads[::2], self.pads[1::2]])
        height, width = outputs[0].shape[2:]
        total = np.zeros(outputs[0].shape) + weights["bias"][:, None, None]
        for row, column in np.ndindex(*self.window):
            shifted = x[:, :, row * self.dilations[0] :, column * self.dilations[1] :]
            taps = shifted[:, :, :: self.strides[0], :: self.strides[1]][:, :, :height, :width]
            total += np.einsum("nchw,fc->nfhw", taps, weights["weight"][:, :, row, column])
        if len(inputs) > 1:
            total += inputs[1].astype(float)
        outputs[0][...] = FUNCTIONS[self.activation](total)
