from typing import get_args

from fuseline_kernels.cpu.kernel import CpuKernel, packed_at, require_at_most, view_arguments
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.problems.vision import Coordinates, Preprocess
from fuseline_kernels.program import Bucket, Launch
from fuseline_kernels.tensors import Array

MAX_CHANNELS = 64


class PreprocessKernel(CpuKernel[Preprocess]):
    def launches(self) -> Bucket:
        problem = self.problem
        count = len(problem.channels)
        require_at_most(count, MAX_CHANNELS, "channels")
        scales = [float(scale) for scale in problem.scales] if problem.scales else (None, None)
        axes = zip(problem.source_size, problem.size, scales, strict=True)
        arguments = (
            problem.inputs[problem.image.slot].dtype.name == "uint8",
            problem.batch,
            count,
            *problem.channels,
            (*get_args(Coordinates), None).index(problem.coordinates),
            *(argument for axis in axes for argument in axis),
            *view_arguments(problem, problem.image, "uint8", "float32"),
            *view_arguments(problem, problem.out, space="output"),
            packed_at(0),
            packed_at(count),
        )
        return Bucket((Launch("preprocess", arguments),))

    def packed_size(self) -> int:
        return 2 * len(self.problem.channels)

    def pack(self, weights: Weights, packed: Array) -> None:
        packed.reshape(2, -1)[...] = weights["scale"], weights["shift"]
