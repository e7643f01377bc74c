from fuseline_kernels.cpu.kernel import (
    FLOAT_BYTES,
    CpuKernel,
    activation_number,
    packed_at,
    require_type,
)
from fuseline_kernels.cpu.packing import StripLayout
from fuseline_kernels.problems.experts import Routing
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.program import Bucket, Launch, Pointer
from fuseline_kernels.tensors import Array


class RoutingKernel(CpuKernel[Routing]):
    @property
    def _layout(self) -> StripLayout:
        return StripLayout(self.instruction_set, "fp32")

    def launches(self) -> Bucket:
        problem = self.problem
        require_type([problem.inputs[0], problem.outputs[0]], "float32")
        require_type([problem.outputs[1]], "int64")
        rows, experts, logits = problem.rows, problem.experts, Pointer("workspace", 0)
        x = (rows, problem.depth, Pointer("input", 0), problem.depth, 1)
        plain = (activation_number("identity"), False)
        product = (*self._layout.arguments(), *x, *plain, 1, experts, packed_at(0), logits, None)
        outputs = (Pointer("output", 0), Pointer("output", 1))
        choice = (rows, experts, problem.chosen, problem.renormalised, logits, *outputs)
        return Bucket(
            (Launch("linear", product), Launch("routing", choice)), (rows * experts * FLOAT_BYTES,)
        )

    def packed_size(self) -> int:
        return self._layout.size(self.problem.depth, self.problem.experts)

    def pack(self, weights: Weights, packed: Array) -> None:
        self._layout.pack([(weights["weight"], weights.get("bias"))], packed)
