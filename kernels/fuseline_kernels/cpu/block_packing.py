"""Lays 4-bit and 8-bit weights out as native/cpu/kernels/blocks/layout.h reads them."""

from dataclasses import dataclass

import numpy as np

from fuseline_kernels.problems.weight_formats import IntegerFormat
from fuseline_kernels.tensors import Array

STRIP = 48  # columns
PADDING = 16
SHORT_RUN, LONG_RUN = 16, 32


@dataclass(frozen=True)
class BlockLayout:
    """The layout is the same for every instruction set, and for float or quantised rows."""

    depth: int
    integers: IntegerFormat

    def arguments(self) -> tuple[int, ...]:
        """What `read_layout` reads."""
        return self.depth, self._block, self.integers.bits, self._header_lines == 2

    @property
    def _block(self) -> int:
        return max(1, min(self.integers.block, self.depth))

    @property
    def _header_lines(self) -> int:
        return 1 if self.integers.zero_points == "none" else 2

    @property
    def _run(self) -> int:
        return SHORT_RUN if self._block <= SHORT_RUN else LONG_RUN

    @property
    def runs(self) -> int:
        whole, rest = divmod(self.depth, self._block)
        return whole * -(-self._block // self._run) + -(-rest // self._run)

    @property
    def _lines(self) -> int:
        headers = -(-self.depth // self._block) * self._header_lines
        return 1 + headers + self.runs * self._run * self.integers.bits // 32

    def size(self, width: int) -> int:
        """The room that a matrix and its bias take, counted in floats."""
        return self._lines * -(-width // PADDING) * PADDING

    def _steps(self, integers: Array) -> Array:
        """The integers packed into 32-bit words, with the shape (blocks, steps, columns)."""
        block, width = self._block, integers.shape[1]
        whole, rest = divmod(self.depth, block)
        terms = np.zeros((whole + (rest > 0), -(-block // self._run) * self._run, width), np.uint8)
        terms[:whole, :block] = integers[: whole * block].reshape(whole, block, width)
        terms[whole:, :rest] = integers[whole * block :]
        terms += 1 << self.integers.bits - 1
        if self.integers.bits == 4:
            halves = terms.reshape(len(terms), terms.shape[1] // 8, 2, 4, width)
            quads: Array = halves[:, :, 0] | halves[:, :, 1] << 4
        else:
            quads = terms.reshape(len(terms), terms.shape[1] // 4, 4, width)
        return np.stack([quads[:, :, i] for i in range(4)], -1).view(np.uint32)[..., 0]

    def pack(self, integers: Array, headers: list[Array], bias: Array | None, zeros: Array) -> None:
        """Writes the strips. `headers` are the scales, then the zero points if there are any."""
        for first in range(0, integers.shape[1], STRIP):
            columns = slice(first, first + STRIP)
            steps = self._steps(integers[:, columns])
            words = [each[:, None, columns].astype(np.float32).view(np.uint32) for each in headers]
            width = steps.shape[-1]
            strip = zeros[first * self._lines :][: self.size(width)].reshape(self._lines, -1)
            if bias is not None:
                strip[0, :width] = bias[columns]
            lines = np.concatenate([*words, steps], 1).reshape(-1, width)
            strip.view(np.uint32)[1:, :width] = lines[: self._lines - 1]
