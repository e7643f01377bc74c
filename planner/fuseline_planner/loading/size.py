"""Holds a model to the limits on nodes and nesting, as if its functions were inlined."""

from collections.abc import Iterable
from typing import NamedTuple

import onnx

from fuseline_planner.contract.errors import ModelTooLarge
from fuseline_planner.contract.limits import Limits
from fuseline_planner.loading.functions import FunctionId, Functions, callee
from fuseline_planner.loading.walk import nested


class _Size(NamedTuple):
    nodes: int
    nesting: int


def check_size(model: onnx.ModelProto, functions: Functions, limits: Limits) -> None:
    """Each function is measured once, so a file that inlines to billions of nodes costs little."""
    sizes: dict[FunctionId, _Size] = {}
    for key, function in functions.items():
        sizes[key] = _measure(function.node, sizes, limits)
    _measure(model.graph.node, sizes, limits)


def _measure(
    body: Iterable[onnx.NodeProto], functions: dict[FunctionId, _Size], limits: Limits
) -> _Size:
    nodes = nesting = 0
    for node, depth in nested(body):
        called = functions.get(callee(node))
        nodes += max(called.nodes, 1) if called else 1  # an empty function takes time to inline too
        nesting = max(nesting, depth + (1 + called.nesting if called else 0))
        if nodes > limits.nodes:
            raise ModelTooLarge(
                f"the model has more than {limits.nodes:,} nodes, counting subgraphs and each call"
                " of a function; simplify it, or raise FUSELINE_MAX_NODES"
            )
        if nesting > limits.nesting:
            raise ModelTooLarge(
                f"the model nests subgraphs and function calls more than {limits.nesting} deep;"
                " flatten it, or raise FUSELINE_MAX_NESTING"
            )
    return _Size(nodes, nesting)
