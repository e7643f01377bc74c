"""Sums, means and maxima: along one axis of a tensor, or over the windows of an image."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from fuseline_kernels.extents import Extent, evaluate
from fuseline_kernels.problems.problem import Problem, Weights
from fuseline_kernels.tensors import Array, Sizes

Summary: TypeAlias = Literal["sum", "mean", "max", "l2"]


def _summarised(x: Array, function: Summary, counted: Array) -> Array:
    """Along axis 1. An element that is not counted must be one that changes nothing.

    The mean of no elements is 0, as ORT has it.
    """
    if function == "max":
        return np.asarray(x.max(1, initial=-np.inf))
    if function == "l2":
        return np.asarray(np.sqrt((x * x).sum(1)))
    return np.asarray(x.sum(1) / np.maximum(counted, 1) if function == "mean" else x.sum(1))


@dataclass(frozen=True, kw_only=True)
class Reduction(Problem):
    """Input 0 as (outer, length, inner), without its middle axis. Integers can only be summed."""

    function: Summary
    outer: Extent
    length: Extent
    inner: Extent

    def compute(
        self, inputs: list[Array], weights: Weights, outputs: list[Array], sizes: Sizes
    ) -> None:
        x = inputs[0].reshape([evaluate(n, sizes) for n in (self.outer, self.length, self.inner)])
        x = x.astype(np.int64 if x.dtype.kind in "iu" else float)
        summary = _summarised(x, self.function, np.array(x.shape[1]))
        outputs[0][...] = summary.reshape(outputs[0].shape)


@dataclass(frozen=True, kw_only=True)
class Scan(Problem):
    """The running sums along the last axis of a tensor of integers."""

    def compute(
        self, inputs: list[Array], weights: Weights, outputs: list[Array], sizes: Sizes
    ) -> None:
        outputs[0][...] = inputs[0].cumsum(-1).reshape(outputs[0].shape)


@dataclass(frozen=True, kw_only=True)
class Pooling(Problem):
    """Over the windows of NCHW images; the output's shape says how many windows there are.

    With no `window` it is over whole images, and the output may lack its last two axes.
    """

    function: Summary
    window: tuple[int, int] | None = None
    strides: tuple[int, int] = (1, 1)
    dilations: tuple[int, int] = (1, 1)
    pads: tuple[int, int] = (0, 0)  # above and to the left
    counts_padding: bool = False  # a mean is over the whole window

    def compute(
        self, inputs: list[Array], weights: Weights, outputs: list[Array], sizes: Sizes
    ) -> None:
        images, channels, *sides = inputs[0].shape
        window = self.window or sides
        counts = outputs[0].shape[2:] if self.window else (1, 1)
        y, x = (
            np.arange(taps)[:, None] * dilation + np.arange(count) * stride - pad
            for taps, count, stride, dilation, pad in zip(
                window, counts, self.strides, self.dilations, self.pads, strict=True
            )
        )
        y, x = (
            at.reshape(-1, *counts) for at in np.broadcast_arrays(y[:, None, :, None], x[:, None])
        )
        inside = (y >= 0) & (y < sides[0]) & (x >= 0) & (x < sides[1])
        planes = inputs[0].reshape(images * channels, *sides).astype(float)
        padding = -np.inf if self.function == "max" else 0
        taps = np.where(inside, planes[:, y * inside, x * inside], padding)
        summary = _summarised(taps, self.function, (inside | self.counts_padding).sum(0))
        outputs[0][...] = summary.reshape(outputs[0].shape)
