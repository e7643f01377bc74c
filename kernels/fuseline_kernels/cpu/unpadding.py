"""Runs on the host even for a GPU model, so that counting the tokens never waits for the GPU."""

from fuseline_kernels.cpu.kernel import CpuKernel, require_type
from fuseline_kernels.problems.unpadding import Unpadding
from fuseline_kernels.program import Bucket, Launch, Pointer
from fuseline_kernels.support import Unavailable


class UnpaddingKernel(CpuKernel[Unpadding]):
    def launches(self) -> Bucket:
        (mask,), reads = self.problem.inputs, set(self.problem.fixed_reads)
        require_type([mask], "bool", "uint8", "int32", "int64", "float32")
        if not reads <= {0, -1}:
            raise Unavailable(
                "To skip padding, the only fixed positions read may be the first and the last."
            )
        elements = (mask.dtype.itemsize, mask.dtype.kind == "f", Pointer("input", 0))
        outputs = (Pointer("output", slot) for slot in range(3))
        arguments = (*mask.shape, 0 in reads, -1 in reads, *elements, *outputs)
        return Bucket((Launch("unpadding", arguments),))
