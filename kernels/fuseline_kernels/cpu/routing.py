from fuseline_kernels.cpu.kernel import (
    FLOAT_BYTES,
    CpuKernel,
    activation_number,
    packed_at,
    require_type,
)
from fuseline_kernels.cpu.packing import matrix_size, pack_matrices
from fuseline_kernels.problems.experts import Routing
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.program import Bucket, Launch, Pointer
from fuseline_kernels.tensors import Array


def _launches(problem: Routing) -> Bucket:
    require_type([problem.inputs[0], problem.outputs[0]], "float32")
    require_type([problem.outputs[1]], "int64")
    rows, experts, logits = problem.rows, problem.experts, Pointer("workspace", 0)
    x = (rows, problem.depth, Pointer("input", 0), problem.depth, 1)
    product = (*x, activation_number("identity"), False, 1, experts, packed_at(0), logits, None)
    outputs = (Pointer("output", 0), Pointer("output", 1))
    choice = (rows, experts, problem.chosen, problem.renormalised, logits, *outputs)
    return Bucket(
        (Launch("linear", product), Launch("routing", choice)), (rows * experts * FLOAT_BYTES,)
    )


def _pack(problem: Routing, weights: Weights, packed: Array) -> None:
    pack_matrices([(weights["weight"], weights.get("bias"))], packed)


KERNEL = CpuKernel(
    "cpu_routing", _launches, lambda each: matrix_size(each.depth, each.experts), _pack
)
