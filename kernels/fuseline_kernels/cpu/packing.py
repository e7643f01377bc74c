"""Lays weights out as native/cpu/kernels/projection.h reads them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from fuseline_kernels.cpu.kernel import FLOAT_BYTES
from fuseline_kernels.problems.weight_formats import STORED_TYPES, WeightFormat
from fuseline_kernels.tensors import Array


@dataclass(frozen=True)
class StripLayout:
    """The fastest layout for one instruction set. The others can read it too."""

    instruction_set: str
    weight_format: WeightFormat

    @property
    def strip(self) -> int:
        """`kBestStrip` of native/cpu/kernels/gemm.h."""
        return 24 if self.instruction_set.startswith("avx2") else 48

    def arguments(self) -> tuple[int, int]:
        """What `read_layout` reads."""
        return self.strip, get_args(WeightFormat).index(self.weight_format)

    def _padded(self, width: int) -> int:
        padding = self.strip // 3
        return -(-width // padding) * padding

    def size(self, depth: int, width: int) -> int:
        """The room that a matrix and its bias take, counted in floats."""
        column_bytes = FLOAT_BYTES + depth * STORED_TYPES[self.weight_format].itemsize
        return column_bytes * self._padded(width) // FLOAT_BYTES

    def pack(self, matrices: Sequence[tuple[Array, Array | None]], zeros: Array) -> None:
        """Writes the strips of equal matrices in turn, each after its bias, into `zeros`."""
        depth, width = matrices[0][0].shape
        for first in range(0, width, self.strip):
            columns = min(self.strip, width - first)
            padded, size = self._padded(columns), self.size(depth, columns)
            for weight, bias in matrices:
                if bias is not None:
                    zeros[:columns] = bias[first : first + columns]
                strip = zeros[padded:size].view(STORED_TYPES[self.weight_format])
                strip.reshape(depth, padded)[:, :columns] = weight[:, first : first + columns]
                zeros = zeros[size:]
