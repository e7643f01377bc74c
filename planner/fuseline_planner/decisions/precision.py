"""Which partitions `precision: int8` applies to: products with weights, but for routers."""

import onnx_ir as ir

from fuseline_kernels.backend import Precision
from fuseline_kernels.problems.linear import Linear
from fuseline_planner.partition.partitions import Partition

# What may lie between a router's product and its choice of experts, and how many of them.
_SCORING = frozenset(
    {"Add", "Cast", "Div", "Flatten", "Identity", "Mul", "Reshape", "Sigmoid", "Softmax"}
)
_SCORING_STEPS = 6


def first_precision(partition: Partition, wanted: Precision) -> Precision:
    """What a partition is tried at, where the client has asked for `wanted`."""
    if wanted != "int8":
        return wanted
    if not has_weights(partition):
        return "auto"
    is_router = any(_is_ranked(value, _SCORING_STEPS) for value in partition.outputs)
    return "fp32" if is_router else "int8"


def has_weights(partition: Partition) -> bool:
    return any(isinstance(call.problem, Linear) for call in partition.calls)


def _is_ranked(scores: ir.Value, steps: int) -> bool:
    return steps > 0 and any(
        node.op_type == "TopK"
        or (node.op_type in _SCORING and _is_ranked(node.outputs[0], steps - 1))
        for node in scores.consumers()
    )
