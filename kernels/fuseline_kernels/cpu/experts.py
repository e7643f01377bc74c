from fuseline_kernels.cpu.kernel import (
    FLOAT_BYTES,
    CpuKernel,
    activation_number,
    packed_at,
    require_type,
)
from fuseline_kernels.cpu.packing import matrix_size, pack_matrices
from fuseline_kernels.problems.experts import Experts
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.program import Bucket, Launch, Pointer
from fuseline_kernels.tensors import Array

_INDEX_BYTES = 8


def _inward_size(problem: Experts) -> int:
    return problem.experts * 2 * matrix_size(problem.depth, problem.hidden)


def _packed_size(problem: Experts) -> int:
    return _inward_size(problem) + problem.experts * matrix_size(problem.hidden, problem.width)


def _launches(problem: Experts) -> Bucket:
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
        problem.rows,
        problem.depth,
        problem.hidden,
        problem.width,
        problem.experts,
        problem.chosen,
        activation_number(problem.activation),
        packed_at(0),
        packed_at(_inward_size(problem)),
        *(Pointer("input", slot) for slot in range(3)),
        Pointer("output", 0),
        *(Pointer("workspace", slot) for slot in range(len(workspace))),
    )
    return Bucket((Launch("experts", arguments),), workspace)


def _pack(problem: Experts, weights: Weights, packed: Array) -> None:
    inward = packed[: _inward_size(problem)].reshape(problem.experts, -1)
    outward = packed[_inward_size(problem) :].reshape(problem.experts, -1)
    for e in range(problem.experts):
        pack_matrices([(weights["gate"][e], None), (weights["up"][e], None)], inward[e])
        pack_matrices([(weights["down"][e], None)], outward[e])


KERNEL = CpuKernel("cpu_experts", _launches, _packed_size, _pack)
