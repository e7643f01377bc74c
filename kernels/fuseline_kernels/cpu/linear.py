from itertools import accumulate

from fuseline_kernels.cpu.byte_linear import rounding_of
from fuseline_kernels.cpu.kernel import (
    CpuKernel,
    activation_number,
    grouped_launches,
    packed_at,
    require_dense_rows,
    require_type,
    view_arguments,
)
from fuseline_kernels.cpu.packing import StripLayout
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.program import Argument, Bucket, Pointer
from fuseline_kernels.support import Unavailable
from fuseline_kernels.tensors import Array


class LinearKernel(CpuKernel[Linear]):
    @property
    def _layout(self) -> StripLayout:
        return StripLayout(self.instruction_set, self.problem.weight_format)

    def _offsets(self) -> list[int]:
        problem = self.problem
        sizes = (self._layout.size(problem.depth, width) for width in problem.widths)
        return list(accumulate(sizes, initial=0))

    def launches(self) -> Bucket:
        problem = self.problem
        if problem.rotations:
            raise Unavailable("the CPU's linear kernel has no rotary embedding")
        require_type(problem.outputs, "float32")
        require_dense_rows(problem.x, problem.depth)
        if problem.integers or any(problem.product_grids):
            raise Unavailable("the CPU has no linear kernel for this kind of quantised product")
        if rounding_of(problem, self.precision) is not None:
            raise Unavailable("at int8, this matrix product is left to the byte_linear kernel")
        widths = problem.widths[:1] if problem.gated else problem.widths
        saved = Pointer("output", 1) if problem.saves_preactivation else None
        outputs: list[tuple[Argument, ...]] = [
            (width, packed_at(offset), Pointer("output", slot), saved)
            for slot, (width, offset) in enumerate(zip(widths, self._offsets(), strict=False))
        ]
        shared = (
            *self._layout.arguments(),
            problem.rows,
            problem.depth,
            *view_arguments(problem, problem.x),
            activation_number(problem.activation),
            problem.gated,
        )
        return Bucket(grouped_launches("linear", shared, outputs))

    def packed_size(self) -> int:
        return self._offsets()[-1]

    def pack(self, weights: Weights, packed: Array) -> None:
        problem = self.problem
        matrices = [
            (weights[f"weight{i}"], weights.get(f"bias{i}")) for i in range(len(problem.widths))
        ]
        groups = [matrices] if problem.gated else [[matrix] for matrix in matrices]
        for group, offset in zip(groups, self._offsets(), strict=False):
            self._layout.pack(group, packed[offset:])
