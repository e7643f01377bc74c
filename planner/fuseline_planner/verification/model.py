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
    choices,
    work,
)
from fuseline_planner.decisions.fused_nodes import declined_together
from fuseline_planner.partition.partitions import Partition
from fuseline_planner.probes.model_inputs import shapes_of
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import SessionSettings
from fuseline_planner.verification.activations import ActivationCheck
from fuseline_planner.verification.compare import UNRELATED
from fuseline_planner.verification.judgement import Judgement, judge
from fuseline_planner.verification.partition_verifier import PartitionVerifier
from fuseline_planner.verification.partitions import finer_precision, refine
from fuseline_planner.verification.placement import ELSEWHERE, open_planned, require_runnable
from fuseline_planner.verification.reference import Reference, remeasured
from fuseline_planner.verification.tolerance import says_nothing
from fuseline_planner.verification.workbench import Workbench


@dataclass(frozen=True)
class Verified:
    """The model that is at the path now, and how it is to be run."""

    decisions: Decisions
    settings: SessionSettings
    verification: Verification


@dataclass(frozen=True)
class _Outcome:
    judgement: Judgement
    settings: SessionSettings
    reference: Reference  # with the noise floor that the judgement rests on

    @property
    def passes(self) -> bool:
        return self.judgement.verdict in ("agrees", "unsure")


def verify_model(
    bench: Workbench, decisions: Decisions, reference: Reference, path: Path
) -> Verified:
    activations = ActivationCheck(bench)
    while True:
        decisions = declined_together(decisions)
        bench.write(decisions, path)
        require_runnable(bench, decisions, path)
        outcome = _run_model(bench, decisions, reference, path)
        checked = activations.run(decisions, outcome.judgement.suspects)
        if choices(checked) != choices(decisions):
            decisions = checked
        elif (decisions := _retreat(bench, checked, outcome.judgement)) == checked:
            break
    if outcome.judgement.verdict == "fails":
        raise UnsupportedModel(f"ONNX Runtime can't run the model: {outcome.judgement.reason}")
    if outcome.judgement.verdict == "disagrees" and bench.settings.source_on_cpu:
        raise UnsupportedModel(
            "ONNX Runtime's own kernels give wrong answers on this card, and the model needs them:"
            f" {outcome.judgement.reason}, where the source ran on the CPU; {ELSEWHERE}"
        )
    verification = _report(bench, decisions, outcome, activations.compared)
    return Verified(decisions, outcome.settings, verification)


def journal_key(decisions: Decisions) -> str:
    return digest("model", work(decisions))


def _run_model(
    bench: Workbench, decisions: Decisions, reference: Reference, path: Path
) -> _Outcome:
    """Judges the model at `path`. If it disagrees, rules out noise and ORT's fusions first."""

    def run(settings: SessionSettings, against: Reference) -> _Outcome:
        judgement = _judge_file(bench, decisions, against, path, settings)
        return _Outcome(judgement, settings, against)

    fused = run(bench.settings, reference)
    # If the one-ulp nudge happened to flip no quantiser, the floor understates the noise.
    was_lucky = reference.sensitivity.quantised and not any(
        says_nothing(bench.tolerance, reference.floor(name, bench.tolerance))
        for name in reference.sensitivity.quantised
    )
    if fused.judgement.verdict == "disagrees" or (
        fused.judgement.verdict == "unsure" and was_lucky
    ):
        closer = remeasured(bench, reference, fused.judgement.suspects, applied(decisions))
        fused = run(bench.settings, closer)
    if fused.passes:
        return fused
    unfused = run(replace(bench.settings, ort_fusions=False, tf32=False), fused.reference)
    return unfused if unfused.passes else fused


def _judge_file(
    bench: Workbench,
    decisions: Decisions,
    reference: Reference,
    path: Path,
    settings: SessionSettings,
) -> Judgement:
    key = journal_key(decisions)
    if applied(decisions) and bench.journal.crashed(key):
        return Judgement("fails", reason="it crashed the build that ran it")
    try:
        with bench.journal.running(key) if applied(decisions) else nullcontext():
            return judge(open_planned(path, settings), reference, bench.tolerance)
    except SessionFailure as failure:
        return Judgement("fails", reason=str(failure))


def _retreat(bench: Workbench, decisions: Decisions, judgement: Judgement) -> Decisions:
    """The decisions to try next; the same ones if these will do, or nothing is left to give up."""
    reason = judgement.reason
    if judgement.verdict == "agrees":
        return decisions
    if judgement.verdict == "unsure":
        unchecked = [part for part, made in applied(decisions).items() if made.error is None]
        verdict = Decision.declined(
            "unavailable",
            "no input was found on which this kernel or the whole model could be checked; send a"
            " sample",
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
            refined = refine(PartitionVerifier(bench, part), decisions[part], step, reason or "")
            result |= dict.fromkeys(group, refined)
        return result
    if (judgement.error or 0) <= bench.rounding.tolerance:
        return all_declined(decisions, "accuracy", f"in the planned model {reason}")
    return all_declined(
        decisions, "mismatch", f"each kernel is correct alone, but in the whole model {reason}"
    )


def _report(
    bench: Workbench, decisions: Decisions, outcome: _Outcome, compared: set[Partition]
) -> Verification:
    judgement, reference, kernels = outcome.judgement, outcome.reference, applied(decisions)
    notes = [reference.note, judgement.reason]
    whole = judgement.verdict == "agrees"
    if kernels and (judgement.suspects or not whole):
        notes.append(_how_kernels_were_checked(len(kernels.keys() & compared), len(kernels)))
    errors = [made.error for made in kernels.values() if made.error is not None]
    if not whole and (worst := max(errors, default=0)) > bench.tolerance:
        notes.append(
            f"rounding explains why one kernel differs from its source nodes by {worst:.1e}"
        )
    if not outcome.settings.ort_fusions:
        notes.append(
            "ONNX Runtime's own fusions are off, because the model passes verification only"
            " without them"
        )
    outputs = reference.nudged_floor | reference.fused_floor
    floors = [min(reference.floor(name, bench.tolerance), UNRELATED) for name in outputs]
    shapes = {repr(shapes): shapes for shapes in (shapes_of(r.feeds) for r in reference.requests)}
    return Verification(
        scope="model" if whole else "partitions" if errors else "none",
        relative_error=judgement.error if whole else max(errors, default=None),
        noise_floor=max(floors, default=None),
        tolerance=bench.tolerance,
        shapes=tuple(shapes.values()),
        note="; ".join(filter(None, notes)) or None,
    )


def _how_kernels_were_checked(on_activations: int, total: int) -> str:
    if not on_activations:
        return "one kernel of each kind and size was checked alone, on generated inputs"
    some = f"{on_activations} of {total} kernels were"
    which = "each kernel was" if on_activations == total else some
    return f"{which} checked alone, on the activations of a real run"
