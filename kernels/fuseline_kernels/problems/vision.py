"""Turning a picture into a network's input."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from fuseline_kernels.extents import Extent, evaluate
from fuseline_kernels.problems.problem import Problem, Weights
from fuseline_kernels.tensors import Array, Sizes, View

Coordinates: TypeAlias = Literal["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]


@dataclass(frozen=True, kw_only=True)
class Preprocess(Problem):
    """Resizes a uint8 or float image bilinearly, then applies each channel's scale and shift.

    Without `coordinates` nothing is resized. Source positions are ONNX Resize's, computed in
    fp32 from `scales`, or from the two sizes if there are none.
    """

    batch: Extent
    channels: tuple[int, ...]  # the image's channel that each output channel reads
    source_size: tuple[Extent, Extent]
    size: tuple[Extent, Extent]
    image: View  # over (batch, channel, *source_size), with any strides
    out: View  # over (batch, channel, *size), covering output 0
    coordinates: Coordinates | None = None
    scales: tuple[float, float] | None = None

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(["scale", "shift"], (len(self.channels),))

    def _positions(self, axis: int, source: int, size: int) -> Array:
        index, half = np.arange(size, dtype=np.float32), np.float32(0.5)
        scale = np.float32(self.scales[axis] if self.scales else size / source)
        if self.coordinates == "align_corners":
            return index * np.float32(source - 1) / np.float32(max(size - 1, 1))
        if self.coordinates == "asymmetric" or (self.coordinates, size) == (
            "pytorch_half_pixel",
            1,
        ):
            return index / scale
        return (index + half) / scale - half

    def compute(
        self, inputs: list[Array], weights: Weights, outputs: list[Array], sizes: Sizes
    ) -> None:
        planes = (self.batch, max(self.channels) + 1, *self.source_size)
        image = self.image.over(inputs, planes, sizes)[:, list(self.channels)].astype(float)
        for axis in (0, 1) if self.coordinates else ():
            source = image.shape[2]
            at = self._positions(axis, source, evaluate(self.size[axis], sizes)).clip(0, source - 1)
            below, part = at.astype(int), (at % 1).astype(float)[:, None]
            above = np.minimum(below + 1, source - 1)
            image = (image[:, :, below] * (1 - part) + image[:, :, above] * part).swapaxes(2, 3)
        out = self.out.over(outputs, (self.batch, len(self.channels), *self.size), sizes)
        out[...] = image * weights["scale"][:, None, None] + weights["shift"][:, None, None]
