"""The source model's answers, and how far it is from itself: the noise floor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from fuseline_planner.errors import InvalidSample, OutOfMemory, Terminated, UnsupportedModel
from fuseline_planner.probes.model_inputs import shapes_of
from fuseline_planner.probes.requests import Answered, Requests, answer
from fuseline_planner.probes.sizes import Scale
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Feeds, Placement, Session
from fuseline_planner.verification.compare import UNRELATED, nudged, output_errors
from fuseline_planner.verification.sensitivity import Sensitivity, sensitivity
from fuseline_planner.verification.workbench import Workbench

_SCALES = (Scale(1, 7), Scale(3, 37), Scale(2, 13, past=6))
_DRAWS = 3  # of each scale, where a near tie could spoil one


@dataclass(frozen=True)
class Reference:
    # The requests in one group are alike, so that a defect shows in them all, and a tie in few.
    groups: list[list[Answered]]
    sensitivity: Sensitivity
    nudged_floor: dict[str, float]  # by output: with the inputs moved by one ulp
    fused_floor: dict[str, float]  # by output: with ONNX Runtime's own fusions
    note: str | None

    @property
    def requests(self) -> list[Answered]:
        return [request for group in self.groups for request in group]


def check_runnable(source: Path, placement: Placement, *, offline: bool) -> None:
    """ONNX Runtime checks each node against its schema, so later stages need not."""
    try:
        Session(
            source, replace(placement, provider="cpu" if offline else placement.provider).literal()
        )
    except SessionFailure as failure:
        # Without the device the CPU provider stands in, and it lacks some of CUDA's operators.
        if not (offline and "Could not find an implementation" in str(failure)):
            raise UnsupportedModel(f"ONNX Runtime can't load the model: {failure}") from failure


def take_reference(bench: Workbench, samples: Sequence[Feeds]) -> Reference:
    traits = sensitivity(bench.graph)
    source = Session(bench.source, bench.placement.literal())
    answered = [_answer_sample(source, feeds, n) for n, feeds in enumerate(samples, 1)]
    groups = [[request] for request in answered if bench.sizer.admits(shapes_of(request.feeds))]
    notes = []
    if len(groups) < len(samples):
        notes.append(
            f"{len(samples) - len(groups)} of the samples break what the plan assumes; "
            "the source model serves such requests"
        )
    draws = _DRAWS if traits.stepped - traits.erratic else 1
    generated = Requests(bench.graph, bench.sizer, source)
    if not groups:
        drawn = [list(islice(generated.near(scale), draws)) for scale in _SCALES]
        groups = list({repr(shapes_of(g[0].feeds)): g for g in drawn if g}.values())
    elif draws > 1:
        together = [request for group in groups for request in group]
        groups = [together + list(islice(generated.near(_SCALES[1]), draws - 1))]
    if not groups:
        notes.append(
            f"the source ran on no generated input ({generated.last_failure}); "
            "send a sample to have the whole model verified"
        )

    requests = [request for group in groups for request in group]
    rng = np.random.default_rng(0)
    nudged_floor = _floor(source, requests, [nudged(r.feeds, rng, 0) for r in requests])
    del source
    try:
        stock = Session(bench.source, bench.placement) if requests else None
    except SessionFailure:
        stock = None
    fused_floor = _floor(stock, requests, [request.feeds for request in requests])
    return Reference(groups, traits, nudged_floor, fused_floor, "; ".join(notes) or None)


def _answer_sample(source: Session, feeds: Feeds, number: int) -> Answered:
    try:
        return Answered(feeds, source.run(feeds))
    except (SessionFailure, OutOfMemory) as failure:
        raise InvalidSample(f"the model can't run sample {number}: {failure}") from failure


def _floor(
    session: Session | None, requests: list[Answered], inputs: list[Feeds]
) -> dict[str, float]:
    floor: dict[str, float] = {}
    for request, feeds in zip(requests, inputs, strict=True):
        errors = dict.fromkeys(request.outputs, UNRELATED)
        try:
            if session is not None:
                errors = output_errors(answer(session, feeds).outputs, request.outputs)
        except (OutOfMemory, Terminated):
            continue
        except SessionFailure:
            pass
        floor = {name: max(error, floor.get(name, 0)) for name, error in errors.items()}
    return floor
