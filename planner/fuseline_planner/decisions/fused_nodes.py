"""Gives a fused attention node of the upload back to ONNX Runtime whole.

Such a node becomes several partitions, as for its projections and for its attention. With only some
of them on our kernels, its attention would run spelled out, and slower than in the upload.
"""

from dataclasses import replace

from fuseline_planner.contract.plan import Fallback
from fuseline_planner.decisions.decision import Decision, Decisions, applied
from fuseline_planner.rewriting.origins import Expansion, expansion_of


def declined_together(decisions: Decisions) -> Decisions:
    """Where a fused node's attention falls back, so does each partition that ends in that node."""
    verdicts: dict[Expansion | None, Decision] = {}
    for part, made in decisions.items():
        if part.engine == "attention" and made.fallback:
            softmaxes = (node for node in part.nodes if node.op_type == "Softmax")
            if expansion := expansion_of(next(softmaxes, None)):
                message = (
                    f"ONNX Runtime runs all of the node '{expansion.node.name}', whose attention "
                    f"fell back: {made.fallback.message}"
                )
                fallback = Fallback.because(made.fallback.code, message)
                verdicts[expansion] = replace(made, fallback=fallback, timing={})
    return decisions | {
        part: verdict
        for part in applied(decisions)
        for output in part.outputs
        if (verdict := verdicts.get(expansion_of(output.producer())))
    }
