from itertools import accumulate, chain

from fuseline_kernels.cpu.kernel import (
    CpuKernel,
    activation_number,
    packed_at,
    require_dense_rows,
    require_type,
    view_arguments,
)
from fuseline_kernels.cpu.packing import matrix_size, pack_matrices
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.program import Argument, Bucket, Launch, Pointer
from fuseline_kernels.tensors import Array

MAX_OUTPUTS = 16


def _offsets(problem: Linear) -> list[int]:
    sizes = (matrix_size(problem.depth, width) for width in problem.widths)
    return list(accumulate(sizes, initial=0))


def _launches(problem: Linear) -> Bucket:
    require_type(problem.outputs, "float32")
    require_dense_rows(problem.x, problem.depth)
    widths = problem.widths[:1] if problem.gated else problem.widths
    saved = Pointer("output", 1) if problem.saves_preactivation else None
    outputs: list[tuple[Argument, ...]] = [
        (width, packed_at(offset), Pointer("output", slot), saved)
        for slot, (width, offset) in enumerate(zip(widths, _offsets(problem), strict=False))
    ]
    shared = (
        problem.rows,
        problem.depth,
        *view_arguments(problem, problem.x),
        activation_number(problem.activation),
        problem.gated,
    )
    groups = [outputs[i : i + MAX_OUTPUTS] for i in range(0, len(outputs), MAX_OUTPUTS)]
    return Bucket(
        tuple(Launch("linear", (*shared, len(group), *chain(*group))) for group in groups)
    )


def _pack(problem: Linear, weights: Weights, packed: Array) -> None:
    matrices = [
        (weights[f"weight{i}"], weights.get(f"bias{i}")) for i in range(len(problem.widths))
    ]
    groups = [matrices] if problem.gated else [[matrix] for matrix in matrices]
    for group, offset in zip(groups, _offsets(problem), strict=False):
        pack_matrices(group, packed[offset:])


KERNEL = CpuKernel("cpu_linear", _launches, lambda problem: _offsets(problem)[-1], _pack)
