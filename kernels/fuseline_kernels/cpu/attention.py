from fuseline_kernels.cpu.grids import grid_arguments
from fuseline_kernels.cpu.kernel import (
    CpuKernel,
    require_at_most,
    require_dense_rows,
    require_type,
    shape_arguments,
    view_arguments,
)
from fuseline_kernels.problems.attention import Attention, Bias, Hide
from fuseline_kernels.program import Argument, Bucket, Launch, Pointer

MAX_HEAD_SIZE = 256
MAX_MASKS = 8

_BIAS, _ADDS, _REPLACES = range(3)


def _mask(problem: Attention, mask: Bias | Hide) -> tuple[Argument, ...]:
    if isinstance(mask, Bias):
        return (_BIAS, 0.0, None, *view_arguments(problem, mask.values))
    keep = view_arguments(problem, mask.keep, "bool") if mask.keep else (None,)
    return (_REPLACES if mask.replaces else _ADDS, float(mask.fill), mask.causal_offset, *keep)


def _sequences(problem: Attention) -> tuple[Argument, ...]:
    if (sequences := problem.sequences) is None:
        return (None,)
    require_type([problem.inputs[sequences.slot]], "int64")
    return (sequences.count, sequences.longest, Pointer("input", sequences.slot))


class AttentionKernel(CpuKernel[Attention]):
    def launches(self) -> Bucket:
        problem = self.problem
        require_at_most(
            max(problem.head_size, problem.value_size), MAX_HEAD_SIZE, "values in a head"
        )
        require_at_most(len(problem.masks), MAX_MASKS, "masks")
        for view in (problem.q, problem.k):
            require_dense_rows(view, problem.head_size)
        for view in (problem.v, problem.out):
            require_dense_rows(view, problem.value_size)
        arguments = (
            *shape_arguments(problem.batch),
            problem.queries,
            problem.keys,
            problem.head_size,
            problem.value_size,
            float(problem.scale),
            problem.zeroes_nan,
            *grid_arguments(problem.score_grid),
            *grid_arguments(problem.probability_grid),
            *view_arguments(problem, problem.q),
            *view_arguments(problem, problem.k),
            *view_arguments(problem, problem.v),
            *view_arguments(problem, problem.out, space="output"),
            len(problem.masks),
            *(argument for mask in problem.masks for argument in _mask(problem, mask)),
            *_sequences(problem),
        )
        return Bucket((Launch("attention", arguments),))
