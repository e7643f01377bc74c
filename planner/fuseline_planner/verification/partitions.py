"""Checks each distinct kernel, and returns to a finer precision where a reduced one won't do."""

from dataclasses import replace

from fuseline_kernels.backend import Precision
from fuseline_planner.decisions.decision import Decision, Decisions, by_signature
from fuseline_planner.verification.partition_verifier import PartitionVerifier
from fuseline_planner.verification.workbench import Workbench


def verify_partitions(bench: Workbench, decisions: Decisions) -> Decisions:
    """One partition stands for all of its signature."""
    result = dict(decisions)
    for group in by_signature(decisions):
        result |= dict.fromkeys(
            group, verify_partition(PartitionVerifier(bench, group[0]), decisions[group[0]])
        )
    return result


def finer_precision(
    bench: Workbench, decision: Decision, *, only_inexact: bool
) -> Precision | None:
    """What to try where the decision's own precision may be why a result is off."""
    # In 16 bits a right kernel can be off by any amount, for it may overflow.
    if decision.precision in ("fp16", "bf16", "int8"):
        return "auto"
    has_tf32 = decision.precision == "auto" and bench.policy.backend.kind == "cuda"
    return "fp32" if has_tf32 and only_inexact else None


def refine(
    verifier: PartitionVerifier, coarse: Decision, precision: Precision, symptom: str
) -> Decision:
    """The partition's verified decision at a finer precision, with the reason for that."""
    reason = f"in {'TF32' if coarse.precision == 'auto' else coarse.precision} {symptom}"
    finer = verifier.bench.policy.decide(verifier.partition, precision)
    if finer.state == "applied":
        finer = verify_partition(verifier, finer)
    if finer.fallback is None:
        runs_in = "full fp32" if precision == "fp32" else "the model's own precision"
        note = finer.note or f"it runs in {runs_in}, because {reason}"
        return replace(finer, note=note, depends_on_weights=True)
    return finer if finer.fallback.unexpected else Decision.declined("accuracy", reason)


def verify_partition(verifier: PartitionVerifier, decision: Decision) -> Decision:
    """The decision if it agrees; else one at a finer precision that does, or a fallback."""
    verdict, _ = verifier.judge(decision)
    failure = verdict.fallback
    if failure is None or failure.code not in ("accuracy", "mismatch"):
        return verdict
    if decision.precision == "int8" and failure.code == "mismatch":
        return verdict  # the loss that 8 bits explain was allowed for, so this is a defect
    finer = finer_precision(verifier.bench, decision, only_inexact=failure.code == "accuracy")
    return refine(verifier, decision, finer, failure.message) if finer else verdict
