"""Gives a fused attention node of the upload back to ONNX Runtime whole.

Such a node becomes several partitions, as for its projections and for its attention. With only some
of them on our kernels, its attention would run spelled out, and slower than in the upload.
"""

from dataclasses import replace

from fuseline_planner.contract.plan import Fallback
from fuseline_planner.decisions.decision import Decision, Decisions, applied
from fuseline_planner.partition.partitions import Partition
from fuseline_planner.rewriting.origins import Expansion, expansion_of


def fused_attention(partition: Partition) -> Expansion | None:
    """The fused node whose attention the partition is."""
    softmaxes = (node for node in partition.nodes if node.op_type == "Softmax")
    return expansion_of(next(softmaxes, None)) if partition.engine == "attention" else None


def declined_together(decisions: Decisions) -> Decisions:
    """Where a fused node's attention falls back, so does each partition that ends in that node."""
    verdicts: dict[Expansion | None, Decision] = {}
    for part, made in decisions.items():
        if made.fallback and (expansion := fused_attention(part)):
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
