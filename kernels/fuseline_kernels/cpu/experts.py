from fuseline_kernels.cpu.kernel import (
    FLOAT_BYTES,
    CpuKernel,
    activation_number,
    packed_at,
    require_type,
)
from fuseline_kernels.cpu.packing import StripLayout
from fuseline_kernels.problems.experts import Experts
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.program import Bucket, Launch, Pointer
from fuseline_kernels.tensors import Array

_INDEX_BYTES = 8


class ExpertsKernel(CpuKernel[Experts]):
    @property
    def _layout(self) -> StripLayout:
        return StripLayout(self.instruction_set, self.problem.weight_format)

    def _inward_size(self) -> int:
        problem = self.problem
        return problem.experts * 2 * self._layout.size(problem.depth, problem.hidden)

    def packed_size(self) -> int:
        problem = self.problem
        outward = self._layout.size(problem.hidden, problem.width)
        return self._inward_size() + problem.experts * outward

    def launches(self) -> Bucket:
        problem = self.problem
        require_type([*problem.inputs[:2], *problem.outputs], "float32")
        require_type([problem.inputs[2]], "int64")
        choices = problem.rows * problem.chosen
        workspace = (
            (problem.experts + 1) * _INDEX_BYTES,
            choices * _INDEX_BYTES,
            choices * problem.hidden * FLOAT_BYTES,
            choices * max(problem.depth, problem.width) * FLOAT_BYTES,
        )
        arguments = (
            *self._layout.arguments(),
            problem.rows,
            problem.depth,
            problem.hidden,
            problem.width,
            problem.experts,
            problem.chosen,
            activation_number(problem.activation),
            packed_at(0),
            packed_at(self._inward_size()),
            *(Pointer("input", slot) for slot in range(3)),
            Pointer("output", 0),
            *(Pointer("workspace", slot) for slot in range(len(workspace))),
        )
        return Bucket((Launch("experts", arguments),), workspace)

    def pack(self, weights: Weights, packed: Array) -> None:
        problem = self.problem
        inward = packed[: self._inward_size()].reshape(problem.experts, -1)
        outward = packed[self._inward_size() :].reshape(problem.experts, -1)
        for e in range(problem.experts):
            gate, up, down = ((weights[name][e], None) for name in ("gate", "up", "down"))
            self._layout.pack([gate, up], inward[e])
            self._layout.pack([down], outward[e])
