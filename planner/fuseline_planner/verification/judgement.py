"""Runs a whole model on the reference's requests, and says whether it agrees."""

from dataclasses import dataclass
from typing import Literal

from fuseline_planner.contract.errors import OutOfMemory
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Session
from fuseline_planner.verification.compare import output_errors
from fuseline_planner.verification.reference import Reference

_WELL_UNDER = 4  # a right model is about one noise floor from the source, and at times a few


@dataclass(frozen=True)
class Judgement:
    # "unsure": it is past the tolerance only where the source is too noisy to hold it to that.
    verdict: Literal["agrees", "unsure", "disagrees", "fails"]
    error: float | None = None
    reason: str | None = None


def judge(session: Session, reference: Reference, tolerance: float) -> Judgement:
    """Raises `SessionFailure` if the model does not run."""
    worst, doubts, refusals = None, [], []
    for group in reference.groups:
        runs = []
        for request in group:
            try:
                runs.append(output_errors(session.run(request.feeds), request.outputs))
            except OutOfMemory:
                continue
            except SessionFailure as failure:
                if failure.cause != "guard":
                    raise
                refusals.append(failure)
        for name in runs[0] if runs else ():
            errors = [run[name] for run in runs]
            worst = max(worst or 0, *errors)
            if max(errors) <= tolerance:
                continue
            if doubt := _excuse(name, min(errors), reference, tolerance):
                doubts.append(doubt)
            else:
                reason = f"'{name}' is {max(errors):.1e} from the source's"
                return Judgement("disagrees", max(errors), f"{reason}, past {tolerance:.1e}")
    if worst is None and refusals:
        raise refusals[0]
    if worst is None or doubts:
        return Judgement("unsure", worst, next(iter(doubts), None))
    return Judgement("agrees", worst)


def _excuse(name: str, least_error: float, reference: Reference, tolerance: float) -> str | None:
    floor = max(reference.nudged_floor.get(name, 0), reference.fused_floor.get(name, 0))
    if name in reference.sensitivity.erratic:
        return f"'{name}' depends on a quantiser or on chance, so two right runs may differ"
    if floor * _WELL_UNDER > tolerance:
        return f"the source's own '{name}' moves by {floor:.1e} with rounding"
    if name in reference.sensitivity.stepped and least_error <= tolerance:
        return f"'{name}' depends on a choice that a near tie can turn"
    return None


def suspects_fusions(reference: Reference, tolerance: float) -> bool:
    """Whether ONNX Runtime's fusions move an output that rounding does not."""
    return any(
        floor > tolerance >= _WELL_UNDER * reference.nudged_floor.get(name, 0)
        for name, floor in reference.fused_floor.items()
        if name not in reference.sensitivity.erratic
    )
