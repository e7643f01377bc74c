"""Runs a whole model on the reference's requests, and says whether it agrees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from fuseline_planner.contract.errors import OutOfMemory
from fuseline_planner.contract.plan import Verification
from fuseline_planner.probes.requests import TimedRun
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Session
from fuseline_planner.verification.compare import (
    UNRELATED,
    describe_error,
    non_finite,
)
from fuseline_planner.verification.reference import Reference, remeasured
from fuseline_planner.verification.tolerance import bound, says_nothing
from fuseline_planner.verification.workbench import Workbench

# "unsure": nothing is seen to be wrong, but noise or a near tie could hide a wrong kernel.
Verdict: TypeAlias = Literal["agrees", "unsure", "disagrees", "fails"]
_WORST_FIRST: tuple[Verdict, ...] = ("disagrees", "unsure", "agrees")


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    error: float | None = None
    reason: str | None = None
    # The requests on which the tolerance alone does not show the model to be right.
    suspects: tuple[TimedRun, ...] = ()


@dataclass(frozen=True)
class _OutputError:
    """Of one output, on one request."""

    request: TimedRun
    error: float
    non_finite: set[str]


def judge(session: Session, reference: Reference, tolerance: float) -> Judgement:
    """Raises `SessionFailure` if the model does not run."""
    measured = _measure(session, reference)
    if not measured:
        return Judgement("unsure")
    outputs = [_judge_output(name, measured[name], reference, tolerance) for name in measured]
    worst = min(outputs, key=lambda one: (_WORST_FIRST.index(one.verdict), -(one.error or 0)))
    suspects = dict.fromkeys(request for one in outputs for request in one.suspects)
    return Judgement(worst.verdict, worst.error, worst.reason, tuple(suspects))


def judge_again(
    bench: Workbench, session: Session, reference: Reference, verification: Verification
) -> Judgement:
    """Judges a verified model on new requests, with at least the plan's noise floor."""
    # The plan has one floor for all outputs, and a very noisy one must not excuse the others.
    if not says_nothing(verification.tolerance, floor := verification.noise_floor or 0):
        outputs = (name for request in reference.requests for name in request.outputs)
        reference = reference.with_floor(dict.fromkeys(outputs, floor))
    judgement = judge(session, reference, verification.tolerance)
    if judgement.verdict != "disagrees":
        return judgement
    closer = remeasured(bench, reference, judgement.suspects)
    return judge(session, closer, verification.tolerance)


def _measure(session: Session, reference: Reference) -> dict[str, list[list[_OutputError]]]:
    """For each output, its errors in each group of requests."""
    measured: dict[str, dict[int, list[_OutputError]]] = {}
    refusals = []
    for number, group in enumerate(reference.groups):
        for request in group:
            try:
                outputs = session.run(request.feeds)
            except OutOfMemory:
                continue
            except SessionFailure as failure:
                if failure.cause != "guard":
                    raise
                refusals.append(failure)
                continue
            for name, error in reference.errors(outputs, request).items():
                found = _OutputError(request, error, non_finite(outputs.get(name)))
                measured.setdefault(name, {}).setdefault(number, []).append(found)
    if refusals and not measured:
        raise refusals[0]
    return {name: list(groups.values()) for name, groups in measured.items()}


def _judge_output(
    name: str, groups: Sequence[Sequence[_OutputError]], reference: Reference, tolerance: float
) -> Judgement:
    runs = [run for group in groups for run in group]
    in_source = non_finite([request.outputs[name] for request in reference.requests])
    for run in runs:
        if stray := run.non_finite - in_source:
            reason = f"the output '{name}' holds {min(stray)}, and the source model's does not"
            return Judgement("disagrees", UNRELATED, reason, (run.request,))

    def result(verdict: Verdict, reason: str, among: Sequence[_OutputError] = runs) -> Judgement:
        run = _worst(among)
        return Judgement(verdict, min(run.error, UNRELATED), reason, (run.request,))

    floor = reference.floor(name, tolerance)
    limit, error = bound(tolerance, floor), _worst(runs).error
    # A near tie does not come back with other numbers of the same shapes, and a defect does.
    may_tie = name in reference.sensitivity.discontinuous
    for group in groups:
        if (min if may_tie else max)(run.error for run in group) > limit:
            how_far = describe_error(_worst(group).error)
            reason = (
                f"the output '{name}' differs from the source model's {how_far}, and"
                f" {limit:.1e} is allowed"
            )
            return result("disagrees", reason, group)

    noise = _describe_noise(name, floor, reference)
    if error > limit:
        tie = "a near tie changed it on some inputs, and it agreed on others of the same shapes"
        return result("unsure", f"'{name}' was not compared on every input: {tie}")
    if says_nothing(tolerance, floor):
        verdict: Verdict = "unsure" if error > tolerance else "agrees"
        sought = "NaN" if math.isinf(limit) else "NaN and gross errors"
        uncompared = f"'{name}' was not compared, except for {sought}: {noise}"
        return result(verdict, uncompared if error > tolerance else noise)
    if error > tolerance:
        return result(
            "agrees",
            f"'{name}' was allowed an error of {limit:.1e}, more than the tolerance: {noise}",
        )
    return Judgement("agrees", error)


def _worst(runs: Sequence[_OutputError]) -> _OutputError:
    return max(runs, key=lambda run: run.error)


def _describe_noise(name: str, floor: float, reference: Reference) -> str:
    amount = f"by {floor:.0%}" if floor >= 0.01 else f"by {floor:.1e}"
    cause = "it amplifies rounding errors or accumulates them"
    if name in reference.sensitivity.random:
        cause = "it draws random numbers"
    elif name in reference.sensitivity.quantised:
        cause = "it quantises activations"
    how_much = "completely" if floor >= UNRELATED else amount
    return f"two correct runs of this model differ {how_much}, because {cause}"
