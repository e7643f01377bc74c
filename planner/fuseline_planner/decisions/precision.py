"""The type that each product is computed in. `precision: int8` applies to all but routers."""

from collections.abc import Iterable

import onnx_ir as ir

from fuseline_kernels.backend import Backend, Candidate, Precision
from fuseline_kernels.extents import evaluate
from fuseline_kernels.problems.experts import Experts
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.tensors import Sizes
from fuseline_planner.contract.plan import ProductType
from fuseline_planner.decisions.decision import Decision
from fuseline_planner.partition.partitions import Call, Partition

_ON_TENSOR_CORES: dict[str, ProductType] = {"float16": "fp16", "bfloat16": "bf16"}

# What may lie between a router's product and its choice of experts, and how many of them.
_SCORING = frozenset(
    {"Add", "Cast", "Div", "Flatten", "Identity", "Mul", "Reshape", "Sigmoid", "Softmax"}
)
_SCORING_STEPS = 6


def first_precision(partition: Partition, wanted: Precision) -> Precision:
    """What a partition is tried at, where the client has asked for `wanted`."""
    if wanted != "int8":
        return wanted
    if not products(partition):
        return "auto"
    is_router = any(_is_ranked(value, _SCORING_STEPS) for value in partition.outputs)
    return "fp32" if is_router else "int8"


def products(partition: Partition) -> list[Linear]:
    return [call.problem for call in partition.calls if isinstance(call.problem, Linear)]


def multiply_adds(partition: Partition, sizes: Sizes) -> int:
    return sum(evaluate(p.rows, sizes) * p.depth * sum(p.widths) for p in products(partition))


def is_quantised(decision: Decision) -> bool:
    """Whether a chosen kernel computes in int8. One with no int8 form stays in floats."""
    return any(candidate.precision == "int8" for candidate in decision.candidates)


def product_type(chosen: Iterable[tuple[Call, Candidate]], backend: Backend) -> ProductType | None:
    """Of the last of a partition's calls that multiplies by weights."""
    for call, candidate in reversed(list(chosen)):
        problem = call.problem
        if not isinstance(problem, Linear | Experts):
            continue
        rounding = problem.row_rounding if isinstance(problem, Linear) else None
        if rounding == "by_block":  # which a file permits, and only a CPU makes use of
            if backend.kind == "cpu" and candidate.precision != "fp32":
                return "int8"
        elif rounding is not None:
            return "int8"
        if candidate.precision != "auto":
            return candidate.precision
        if backend.kind == "cpu":
            return "fp32"
        return _ON_TENSOR_CORES.get(problem.outputs[0].dtype.name, "tf32")
    return None


def _is_ranked(scores: ir.Value, steps: int) -> bool:
    return steps > 0 and any(
        node.op_type == "TopK"
        or (node.op_type in _SCORING and _is_ranked(node.outputs[0], steps - 1))
        for node in scores.consumers()
    )
