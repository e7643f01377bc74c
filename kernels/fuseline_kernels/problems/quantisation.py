"""How ONNX rounds floats to 8-bit integers. Rounding is part of the meaning, so it is in fp32."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from fuseline_kernels.tensors import Array


@dataclass(frozen=True)
class Grid:
    """A quantisation grid: the values that a QuantizeLinear and its DequantizeLinear can produce.

    They are `scale` times the integers from `lowest` to `highest`. The zero point is already taken
    off those two, which are at most 255 apart and have 0 between them.
    """

    scale: float
    lowest: int
    highest: int

    @classmethod
    def spanning(cls, x: Array) -> "Grid":
        """The grid that DynamicQuantizeLinear chooses for the tensor."""
        low, high = np.float32(x.min(initial=0)), np.float32(x.max(initial=0))
        scale = (high - low) / np.float32(255) if high > low else np.float32(1)
        zero_point = int(np.rint(np.clip(-low / scale, 0, 255)))
        return cls(float(scale), -zero_point, 255 - zero_point)

    def rounded(self, x: Array) -> Array:
        steps = np.rint(x.astype(np.float32) / np.float32(self.scale))
        return np.asarray(np.clip(steps, self.lowest, self.highest).astype(float) * self.scale)


# How a file rounds the rows of a product with integer weights:
# - None: not at all.
# - a Grid: to that grid (static quantisation).
# - "by_tensor": to the grid that spans all the rows (DynamicQuantizeLinear).
# - "by_block": each block of a row to the integers from -127 to 127, times a scale that takes its
#   largest magnitude to 127. MatMulNBits permits this at accuracy level 4, and does not demand it.
RowRounding: TypeAlias = Grid | Literal["by_tensor", "by_block"] | None


def rounded_rows(x: Array, rounding: RowRounding, block: int) -> Array:
    if rounding is None:
        return x
    if rounding != "by_block":
        return (rounding if isinstance(rounding, Grid) else Grid.spanning(x)).rounded(x)
    blocks = np.split(x.astype(np.float32), range(block, x.shape[-1], block), axis=-1)
    return np.concatenate([_rounded_symmetrically(part) for part in blocks], axis=-1)


def _rounded_symmetrically(x: Array) -> Array:
    largest = np.abs(x).max(-1, keepdims=True, initial=0)
    inverse = np.divide(np.float32(127), largest, out=np.zeros_like(largest), where=largest > 0)
    return np.asarray(np.rint(x * inverse).astype(float) * (largest / np.float32(127)))
