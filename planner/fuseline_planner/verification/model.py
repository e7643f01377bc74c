"""Checks the whole lowered model, and steps back towards the source until it agrees."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from fuseline_planner.contract.digest import digest
from fuseline_planner.contract.errors import UnsupportedModel
from fuseline_planner.contract.plan import Verification
from fuseline_planner.decisions.decision import (
    Decision,
    Decisions,
    all_declined,
    applied,
    by_signature,
    work,
)
from fuseline_planner.probes.model_inputs import shapes_of
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Placement, Session
from fuseline_planner.verification.judgement import Judgement, judge, suspects_fusions
from fuseline_planner.verification.partition_verifier import PartitionVerifier
from fuseline_planner.verification.partitions import finer_precision, refine
from fuseline_planner.verification.reference import Reference
from fuseline_planner.verification.workbench import Workbench


@dataclass(frozen=True)
class Verified:
    """The model that is at the path now, and how it is to be run."""

    decisions: Decisions
    placement: Placement
    verification: Verification


def verify_model(
    bench: Workbench, decisions: Decisions, reference: Reference, path: Path
) -> Verified:
    while True:
        bench.write(decisions, path)
        judgement, placement = _best_placement(bench, decisions, reference, path)
        retreat = _retreat(bench, decisions, judgement)
        if retreat == decisions:
            break
        decisions = retreat
    if judgement.verdict == "fails":
        raise UnsupportedModel(f"ONNX Runtime can't run the model: {judgement.reason}")
    return Verified(
        decisions, placement, _report(bench, decisions, reference, judgement, placement)
    )


def journal_key(decisions: Decisions) -> str:
    return digest("model", work(decisions))


def _best_placement(
    bench: Workbench, decisions: Decisions, reference: Reference, path: Path
) -> tuple[Judgement, Placement]:
    def run(placement: Placement) -> Judgement:
        key = journal_key(decisions)
        if applied(decisions) and bench.journal.crashed(key):
            return Judgement("fails", reason="it crashed the build that ran it")
        try:
            with bench.journal.running(key) if applied(decisions) else nullcontext():
                session = Session(path, placement, our_kernels=True)
                return judge(session, reference, bench.tolerance)
        except SessionFailure as failure:
            return Judgement("fails", reason=str(failure))

    fused = run(bench.placement)
    if fused.verdict == "agrees":
        return fused, bench.placement
    if fused.verdict == "unsure" and not suspects_fusions(reference, bench.tolerance):
        return fused, bench.placement
    plain = replace(bench.placement, ort_fusions=False, tf32=False)
    unfused = run(plain)
    if unfused.verdict == "agrees" or (unfused.verdict == "unsure" and fused.verdict != "unsure"):
        return unfused, plain
    return fused, bench.placement


def _retreat(bench: Workbench, decisions: Decisions, judgement: Judgement) -> Decisions:
    """The decisions to try next; the same ones if these will do, or nothing is left to give up."""
    reason = judgement.reason
    if judgement.verdict == "agrees":
        return decisions
    if judgement.verdict == "unsure":
        unchecked = [part for part, made in applied(decisions).items() if made.error is None]
        verdict = Decision.declined(
            "unavailable", "no generated input ran it or the model, so it can't be verified"
        )
        return decisions | dict.fromkeys(unchecked, replace(verdict, depends_on_weights=True))
    if judgement.verdict == "fails":
        return all_declined(decisions, "execution", f"the planned model failed: {reason}")

    # Each kernel agrees with its own source nodes, so rounding is the first suspect.
    finer = {
        group[0]: (group, step)
        for group in by_signature(decisions)
        if (step := finer_precision(bench, decisions[group[0]], only_inexact=True))
    }
    if finer:
        result = dict(decisions)
        by_error = sorted(finer, key=lambda part: decisions[part].error or 0)
        for part in by_error[len(by_error) // 2 :]:
            group, step = finer[part]
            refined = refine(
                PartitionVerifier(bench, part), decisions[part], step, f"the model's {reason}"
            )
            result |= dict.fromkeys(group, refined)
        return result
    if (judgement.error or 0) <= bench.rounding.tolerance:
        return all_declined(decisions, "accuracy", f"in the planned model {reason}")
    return all_declined(
        decisions, "mismatch", f"each kernel agrees, but in the whole model {reason}"
    )


def _report(
    bench: Workbench,
    decisions: Decisions,
    reference: Reference,
    judgement: Judgement,
    placement: Placement,
) -> Verification:
    notes = [reference.note, judgement.reason]
    floors = [*reference.nudged_floor.values()]
    if placement.ort_fusions:
        floors += reference.fused_floor.values()
    else:
        notes.append("ONNX Runtime's own fusions are off, because the model agrees without them")
    errors = [made.error for made in applied(decisions).values() if made.error is not None]
    whole = judgement.verdict == "agrees"
    shapes = {repr(shapes): shapes for shapes in (shapes_of(r.feeds) for r in reference.requests)}
    return Verification(
        scope="model" if whole else "partitions" if errors else "none",
        relative_error=judgement.error if whole else max(errors, default=None),
        noise_floor=max(floors, default=None),
        tolerance=bench.tolerance,
        shapes=tuple(shapes.values()),
        note="; ".join(filter(None, notes)) or None,
    )
