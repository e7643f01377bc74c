"""Softmax with its row maximum subtracted first, whole or as Exp over ReduceSum.

Without that subtraction Exp overflows and underflows where Softmax does not, so it is no Softmax.
"""

from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.graph.spellings.raising import Spelling
from fuseline_planner.graph.values import Operation, Value, made_by


def _reduction(kind: str, x: Value, statistic: Value) -> Operation | None:
    """The reduction of `x` that `statistic` spreads back over it."""
    found = made_by(statistic.root, kind)
    if found is None or found.inputs[0].shape != x.shape or not found.inputs[0].same_elements(x):
        return None
    axes = found.attributes["axes"]
    kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    return found if axes and statistic.layout == Layout.dense(kept).broadcast(x.shape) else None


def _shifted(value: Value, axes: list[int], parts: list[Operation]) -> Spelling | None:
    """The Softmax of x, where `value` is x - max(x) and `parts` take the Softmax of that."""
    shift = made_by(value, "sub")
    peak = shift and _reduction("max_over", *shift.inputs)
    if not shift or not peak or shift.result.shape != value.shape:
        return None
    if peak.attributes["axes"] != axes:
        return None
    return Spelling("softmax", shift.inputs[:1], [shift, peak, *parts], {"axes": axes})


def read(graph: SemanticGraph, last: Operation) -> Spelling | None:
    if last.kind == "softmax":
        return _shifted(last.inputs[0], last.attributes["axes"], [last])
    exp = made_by(last.inputs[0], "exp") if last.kind == "div" else None
    total = exp and _reduction("sum_over", *last.inputs)
    if not exp or not total or exp.result.shape != last.result.shape:
        return None
    return _shifted(exp.inputs[0], total.attributes["axes"], [exp, total, last])
