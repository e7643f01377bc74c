"""How a weight matrix is stored, which is independent of how a product with it is computed."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import ml_dtypes
import numpy as np

from fuseline_kernels.tensors import Array, DType

# The type that the file stores a problem's matrices in, so narrowing them to it is exact. The
# arrays that go with the problem may still be of any float type. Biases are always kept in fp32.
WeightFormat: TypeAlias = Literal["fp32", "fp16", "bf16"]

STORED_TYPES: dict[WeightFormat, DType] = {
    "fp32": np.dtype(np.float32),
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}


@dataclass(frozen=True)
class IntegerFormat:
    """A matrix of (integer - zero point) * scale, with a scale for each block of each column.

    The integers are signed and come as int8, whatever their bits: an unsigned file's are moved down
    by half their range, and so are its zero points. The scales and zero points come as floats.
    """

    bits: Literal[4, 8]
    block: int  # the last may be shorter; the whole depth for scales by tensor or by column
    zero_points: Literal["none", "integer", "float"] = "none"

    def shapes(self, depth: int, width: int) -> dict[str, tuple[int, ...]]:
        """The shapes of the scales and, if there are any, of the zero points."""
        names = ["scale"] if self.zero_points == "none" else ["scale", "zero_point"]
        return dict.fromkeys(names, (-(-depth // self.block), width))

    def dequantised(self, integers: Array, scale: Array, zero_point: Array | None) -> Array:
        """The matrix as floats, in the type of the scales."""
        blocks = np.arange(len(integers)) // self.block
        moved = integers if zero_point is None else integers - zero_point[blocks]
        return np.asarray(moved * scale[blocks], scale.dtype)
