from fuseline_kernels.cpu.attention import MAX_HEAD_SIZE
from fuseline_kernels.cpu.kernel import (
    FLOAT_BYTES,
    CpuKernel,
    require_at_most,
    require_dense_rows,
    require_type,
    view_arguments,
)
from fuseline_kernels.extents import minimum
from fuseline_kernels.problems.paged_attention import PagedAttention, value_stride
from fuseline_kernels.program import Bucket, Launch, Pointer

# As in paged_attention.cpp.
_FEW_ROWS, _MOST_SPLITS = 16, 8


class PagedAttentionKernel(CpuKernel[PagedAttention]):
    def launches(self) -> Bucket:
        problem = self.problem
        widest = max(problem.head_size, problem.value_size)
        require_at_most(widest, MAX_HEAD_SIZE, "values in a head")
        for view in (problem.q, problem.k):
            require_dense_rows(view, problem.head_size)
        require_dense_rows(problem.v, problem.value_size)
        cache, table, *_ = problem.inputs[problem.cache :]
        require_type([cache, *problem.outputs], "float32")
        arguments = (
            *(1, problem.rows),
            *(problem.heads, problem.groups, problem.head_size, problem.value_size),
            float(problem.scale),
            problem.window or 0,
            *(cache.shape[0], *table.shape),
            *view_arguments(problem, problem.q),
            *view_arguments(problem, problem.k),
            *view_arguments(problem, problem.v),
            *(Pointer("input", slot) for slot in range(problem.cache, len(problem.inputs))),
            Pointer("output", 0),
            Pointer("workspace", 0),
        )
        partials = minimum(problem.rows, _FEW_ROWS) * problem.heads * _MOST_SPLITS
        workspace = partials * (value_stride(problem.value_size) + 2) * FLOAT_BYTES
        return Bucket((Launch("paged_attention", arguments),), (workspace,))
