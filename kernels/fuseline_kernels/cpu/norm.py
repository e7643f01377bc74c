from fuseline_kernels.cpu.kernel import CpuKernel, packed_at, require_type
from fuseline_kernels.problems.norm import Norm
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.program import Bucket, Launch, Pointer
from fuseline_kernels.support import Unavailable
from fuseline_kernels.tensors import Array


class NormKernel(CpuKernel[Norm]):
    def launches(self) -> Bucket:
        problem = self.problem
        if problem.source:
            raise Unavailable("The CPU kernel can't fuse elementwise operations ahead of a norm.")
        require_type([*problem.inputs, *problem.outputs], "float32")
        arguments = (
            problem.rows,
            problem.width,
            problem.centred,
            float(problem.epsilon),
            packed_at(0),
            packed_at(problem.width) if problem.has_bias else None,
            Pointer("input", 0),
            problem.residual_rows or 0,
            None if problem.residual_rows is None else Pointer("input", 1),
            Pointer("output", 0),
            Pointer("output", 1) if problem.saves_sum else None,
        )
        return Bucket((Launch("norm", arguments),))

    def packed_size(self) -> int:
        return self.problem.width * (1 + self.problem.has_bias)

    def pack(self, weights: Weights, packed: Array) -> None:
        problem = self.problem
        packed[: problem.width] = weights["scale"]
        if problem.has_bias:
            packed[problem.width :] = weights["bias"]
