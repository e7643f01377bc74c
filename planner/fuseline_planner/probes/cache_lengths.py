"""Makes up the lengths that a GroupQueryAttention takes, which must fit its tokens and cache."""

import onnx_ir as ir

from fuseline_kernels.extents import evaluate
from fuseline_kernels.tensors import Sizes
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.rewriting.origins import expansion_of

_QUERY, _PAST_KEY, _LAST_POSITIONS, _TOTAL_LENGTH = 0, 3, 5, 6  # places among its inputs


def cache_lengths(graph: SemanticGraph, sizes: Sizes) -> dict[ir.Value, int]:
    """The number to fill each of the model's inputs with that is such a length."""
    lengths: dict[ir.Value, int] = {}
    for inputs in _operands(graph):
        query, cache = (x and graph.tensor(x) for x in (inputs[_QUERY], inputs[_PAST_KEY]))
        if not query:
            continue
        batch, new = (evaluate(extent, sizes) for extent in query.shape[:2])
        buffer = cache.shape[2] if cache else 0
        if batch > 1 and new > 1:  # ONNX Runtime takes this as a first prompt only
            total = new
        elif isinstance(buffer, int):  # a buffer of a fixed size has room for the new tokens
            total = max(new, buffer)
        else:
            total = new + evaluate(buffer, sizes)
        for place, length in ((_LAST_POSITIONS, total - 1), (_TOTAL_LENGTH, total)):
            if (value := _before_casts(inputs[place])) is not None:
                lengths[value] = length
    return lengths


def _operands(graph: SemanticGraph) -> list[tuple[ir.Value | None, ...]]:
    """Those of each such node, whether it was expanded or not."""
    expansions = ((node, expansion_of(node)) for node in graph.model.graph)
    uploaded = dict((e.node, e.inputs) if e else (n, tuple(n.inputs)) for n, e in expansions)
    return [inputs for node, inputs in uploaded.items() if node.op_type == "GroupQueryAttention"]


def _before_casts(value: ir.Value | None) -> ir.Value | None:
    while value is not None and (node := value.producer()) is not None:
        value = node.inputs[0] if node.op_type == "Cast" else None
    return value
