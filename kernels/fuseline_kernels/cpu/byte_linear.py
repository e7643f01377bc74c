"""Products of 8-bit rows and weights: those of quantised files, and of `precision: int8`."""

from enum import IntEnum
from itertools import accumulate

import numpy as np

from fuseline_kernels.backend import Precision
from fuseline_kernels.cpu.byte_packing import (
    ByteMatrix,
    limits_bytes,
    matrix_bytes,
    pack_limits,
    tile_bytes,
)
from fuseline_kernels.cpu.grids import grid_arguments
from fuseline_kernels.cpu.integer_outputs import launches_for_outputs
from fuseline_kernels.cpu.kernel import (
    FLOAT_BYTES,
    CpuKernel,
    require_at_most,
    view_arguments,
)
from fuseline_kernels.extents import ceil_div
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.problems.quantisation import Grid
from fuseline_kernels.program import Bucket, Pointer
from fuseline_kernels.support import Unavailable
from fuseline_kernels.tensors import Array

MAX_DEPTH = 32768
TILE_ROWS = 6
SUMS_PAIRS = ("avx2", "avx512")  # `kSumsPairs` of native/cpu/kernels/dot.h


class Rounding(IntEnum):
    ROTATED = 0
    TO_GRID = 1
    BY_TENSOR = 2


def rounding_of(problem: Linear, precision: Precision) -> Rounding | None:
    """How this kernel would round the rows, or None if the product is not one of its kinds."""
    integers = problem.integers
    if not 0 < problem.depth <= MAX_DEPTH:
        return None
    if integers and (integers.bits != 8 or integers.block < problem.depth):
        return None
    if problem.row_rounding is None:
        return Rounding.ROTATED if precision == "int8" else None
    if not integers or integers.zero_points == "float" or problem.row_rounding == "by_block":
        return None
    return Rounding.BY_TENSOR if problem.row_rounding == "by_tensor" else Rounding.TO_GRID


class ByteLinearKernel(CpuKernel[Linear]):
    def _offsets(self) -> list[int]:
        """The byte offset of each packed matrix, then of the end. The `Limits` precede them."""
        depth = self.problem.depth
        sizes = (matrix_bytes(depth, width) for width in self.problem.widths)
        return list(accumulate(sizes, initial=limits_bytes(depth)))

    def launches(self) -> Bucket:
        problem = self.problem
        require_at_most(problem.depth, MAX_DEPTH, "terms in a sum of 8-bit products")
        rounding = rounding_of(problem, self.precision)
        if rounding is None:
            raise Unavailable("this kernel needs 8-bit activations and 8-bit weights")
        grid = problem.row_rounding if isinstance(problem.row_rounding, Grid) else None
        shared = (
            problem.rows,
            problem.depth,
            *view_arguments(problem, problem.x),
            rounding.value,
            *grid_arguments(grid),
            Pointer("weight", 0),
            Pointer("workspace", 0),
        )
        tiles = ceil_div(problem.rows, TILE_ROWS)
        return Bucket(
            launches_for_outputs("byte_linear", shared, problem, self._offsets()[:-1]),
            workspace=(tiles * tile_bytes(problem.depth),),
        )

    def rounds_rows(self) -> bool:
        return True

    def packed_size(self) -> int:
        return self._offsets()[-1] // FLOAT_BYTES

    def _matrix(self, weights: Weights, i: int) -> ByteMatrix:
        if self.problem.row_rounding is None:
            floats = self.problem.matrix(weights, i)
            return ByteMatrix.rotated(floats, self.instruction_set in SUMS_PAIRS)
        scales = weights[f"scale{i}"]
        zero_points = weights.get(f"zero_point{i}", np.zeros_like(scales))
        return ByteMatrix.exact(weights[f"weight{i}"], scales[0], zero_points[0])

    def pack(self, weights: Weights, packed: Array) -> None:
        room = packed.view(np.uint8)
        matrices = [self._matrix(weights, i) for i in range(len(self.problem.widths))]
        pack_limits(matrices, room)
        for i, (matrix, offset) in enumerate(zip(matrices, self._offsets(), strict=False)):
            matrix.pack(weights.get(f"bias{i}"), room[offset:])
