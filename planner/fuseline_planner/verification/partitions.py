"""Checks each distinct kernel, and returns to a finer precision where a reduced one won't do."""

from dataclasses import replace

from fuseline_kernels.backend import Precision
from fuseline_planner.decisions.decision import Decision, Decisions, by_signature
from fuseline_planner.plan import Fallback
from fuseline_planner.verification.trial import Trial
from fuseline_planner.verification.workbench import Workbench

REDUCED = ("fp16", "bf16")


def verify_partitions(bench: Workbench, decisions: Decisions) -> Decisions:
    """One partition stands for all of its signature."""
    result = dict(decisions)
    for group in by_signature(decisions):
        trial = Trial(bench, group[0])
        result |= dict.fromkeys(
            group, verify(trial, decisions[group[0]], bench.policy.options.precision)
        )
    return result


def verify(trial: Trial, decision: Decision, precision: Precision) -> Decision:
    verdict, _ = trial.judge(decision, precision)
    failure = verdict.fallback
    if failure is None or failure.code not in ("accuracy", "mismatch"):
        return verdict
    # In 16 bits a right kernel can be off by any amount, for it may overflow.
    if precision in REDUCED:
        return refine(trial, "auto", f"in {precision} {failure.message}")
    has_tf32 = precision == "auto" and trial.bench.policy.backend.kind == "cuda"
    if has_tf32 and failure.code == "accuracy":
        return refine(trial, "fp32", f"with TF32 {failure.message}")
    return verdict


def refine(trial: Trial, precision: Precision, reason: str) -> Decision:
    """The partition's verified decision at a finer precision, with the reason for that."""
    finer = trial.bench.policy.decide(trial.partition, precision)
    if finer.state == "applied":
        finer = verify(trial, finer, precision)
    if finer.fallback is None:
        runs_in = "full fp32" if precision == "fp32" else "the model's own precision"
        note = finer.note or f"it runs in {runs_in}, because {reason}"
        return replace(finer, note=note, depends_on_weights=True)
    if finer.fallback.unexpected:
        return finer
    return replace(finer, fallback=Fallback.because("accuracy", reason), depends_on_weights=True)
