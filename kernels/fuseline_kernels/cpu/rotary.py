from fuseline_kernels.cpu.kernel import (
    CpuKernel,
    require_dense_rows,
    shape_arguments,
    view_arguments,
)
from fuseline_kernels.problems.rotary import Rotary
from fuseline_kernels.program import Bucket, Launch
from fuseline_kernels.tensors import View


def _as_one_row(view: View) -> View:
    return View(view.slot, (*view.strides[:-1], 0, 1), view.offset)


class RotaryKernel(CpuKernel[Rotary]):
    def launches(self) -> Bucket:
        problem = self.problem
        for view in (problem.x, problem.out):
            require_dense_rows(view, problem.head_size)
        arguments = (
            *shape_arguments(problem.batch),
            problem.head_size,
            problem.pairs,
            problem.interleaved,
            *view_arguments(problem, _as_one_row(problem.x)),
            *view_arguments(problem, _as_one_row(problem.out), space="output"),
            *view_arguments(problem, problem.cos),
            *view_arguments(problem, problem.sin),
        )
        return Bucket((Launch("rotary", arguments),))
