"""Products with 4-bit or 8-bit weights that have a scale for each block, or for each column."""

from abc import abstractmethod
from itertools import accumulate

from fuseline_kernels.cpu.block_packing import BlockLayout
from fuseline_kernels.cpu.byte_linear import SUMS_PAIRS, rounding_of
from fuseline_kernels.cpu.grids import grid_arguments
from fuseline_kernels.cpu.integer_outputs import launches_for_outputs
from fuseline_kernels.cpu.kernel import FLOAT_BYTES, CpuKernel, view_arguments
from fuseline_kernels.extents import Extent
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.problems.quantisation import Grid
from fuseline_kernels.program import Argument, Bucket, Pointer
from fuseline_kernels.support import Unavailable
from fuseline_kernels.tensors import Array

ROW_RUN_BYTES = 44  # `RowRun` of native/cpu/kernels/blocks/rows.h


class _BlockKernel(CpuKernel[Linear]):
    entry: str

    @abstractmethod
    def _rounding(self) -> tuple[tuple[Argument, ...], tuple[Extent, ...]]:
        """The arguments and the workspace for quantising the rows. May raise `Unavailable`."""

    @property
    def _layout(self) -> BlockLayout:
        if self.problem.integers is None:
            raise Unavailable("this kernel needs quantised weights, and these are floats")
        return BlockLayout(self.problem.depth, self.problem.integers)

    def _offsets(self) -> list[int]:
        """Where each packed matrix starts, and where the last one ends, counted in floats."""
        return list(accumulate(map(self._layout.size, self.problem.widths), initial=0))

    def rounds_rows(self) -> bool:
        problem = self.problem
        if problem.row_rounding is not None:
            # The model permits quantising by block but does not require it, so fp32 skips it.
            return problem.row_rounding == "by_block" and self.precision != "fp32"
        # Where sums are kept in 16 bits, 8-bit weights take longer as integers than as floats.
        gains = self._layout.integers.bits == 4 or self.instruction_set not in SUMS_PAIRS
        return self.precision == "int8" and gains

    def launches(self) -> Bucket:
        problem, layout = self.problem, self._layout
        if rounding_of(problem, self.precision) is not None:
            raise Unavailable("this matrix product is left to the byte_linear kernel")
        rounding, workspace = self._rounding()
        shared = (*layout.arguments(), problem.rows, *view_arguments(problem, problem.x), *rounding)
        offsets = [offset * FLOAT_BYTES for offset in self._offsets()[:-1]]
        return Bucket(
            launches_for_outputs(self.entry, shared, problem, offsets), workspace=workspace
        )

    def packed_size(self) -> int:
        return self._offsets()[-1]

    def pack(self, weights: Weights, packed: Array) -> None:
        layout = self._layout
        names = layout.integers.shapes(layout.depth, 0)
        for i, offset in enumerate(self._offsets()[:-1]):
            headers = [weights[f"{name}{i}"] for name in names]
            layout.pack(weights[f"weight{i}"], headers, weights.get(f"bias{i}"), packed[offset:])


class WidenedLinearKernel(_BlockKernel):
    """Multiplies in fp32."""

    entry = "widened_linear"

    def _rounding(self) -> tuple[tuple[Argument, ...], tuple[Extent, ...]]:
        problem = self.problem
        if isinstance(problem.row_rounding, Grid):
            arguments = (*grid_arguments(problem.row_rounding), Pointer("workspace", 0))
            return arguments, (problem.rows * problem.depth * FLOAT_BYTES,)
        if problem.row_rounding == "by_tensor" or self.rounds_rows():
            raise Unavailable("this kernel needs float activations, and these are quantised")
        return grid_arguments(None), ()


class BlockLinearKernel(_BlockKernel):
    """Rounds each block of a row to 8 bits, and multiplies integers."""

    entry = "block_linear"

    def _rounding(self) -> tuple[tuple[Argument, ...], tuple[Extent, ...]]:
        if not self.rounds_rows():
            raise Unavailable("this kernel needs activations that are quantised by block")
        return (Pointer("workspace", 0),), (self.problem.rows * self._layout.runs * ROW_RUN_BYTES,)
