"""The integers, scales and zero points that a constant matrix is stored as."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fuseline_kernels.tensors import Array


@dataclass(frozen=True, eq=False)
class Quantised:
    """(integers - zero points) * scales. The integers are signed, and all are read on demand."""

    bits: Literal[4, 8]
    block: tuple[int, int]  # the rows and the columns that share a scale
    zero_point_kind: Literal["none", "integer", "float"]
    integers: Callable[[], Array]
    scales: Callable[[], Array]  # one for each block; so are the zero points
    zero_points: Callable[[], Array]

    def floats(self) -> Array:
        integers = self.integers()
        rows, columns = (
            np.arange(n) // size for n, size in zip(integers.shape, self.block, strict=True)
        )
        blocks = np.ix_(rows, columns)
        return np.asarray((integers - self.zero_points()[blocks]) * self.scales()[blocks])
