"""Tensors as a kernel is handed them, and the strided views through which it reads them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from fuseline_kernels.extents import Extent, Shape, evaluate

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Sizes: TypeAlias = Mapping[str, int]


@dataclass(frozen=True)
class Tensor:
    """Dense and row-major. With `channels_last`, `shape` is NHWC where the model has NCHW."""

    dtype: DType
    shape: Shape
    channels_last: bool = False

    def empty(self, sizes: Sizes) -> Array:
        return np.empty([evaluate(extent, sizes) for extent in self.shape], self.dtype)


@dataclass(frozen=True)
class View:
    """Where a problem's index lands in input or output number `slot`, counted in elements.

    A stride is 0 along an axis that is broadcast, and negative along one that is reversed.
    """

    slot: int
    strides: Shape
    offset: Extent = 0

    def over(self, arrays: list[Array], shape: Shape, sizes: Sizes) -> Array:
        """The view as a NumPy array that shares the tensor's memory."""
        flat = arrays[self.slot].reshape(-1)
        return np.lib.stride_tricks.as_strided(
            flat[evaluate(self.offset, sizes) :],
            [evaluate(extent, sizes) for extent in shape],
            [evaluate(stride, sizes) * flat.itemsize for stride in self.strides],
        )
