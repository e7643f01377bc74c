"""The source model's answers, and how far it is from itself: the noise floor."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np

from fuseline_planner.contract.batching import Padding
from fuseline_planner.contract.errors import (
    InvalidSample,
    OutOfMemory,
    Terminated,
    UnsupportedModel,
)
from fuseline_planner.probes.model_inputs import shapes_of
from fuseline_planner.probes.requests import RequestGenerator, TimedRun, timed_run
from fuseline_planner.probes.sizes import Scale
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.padding import zeroed
from fuseline_planner.runtime.sessions import Feeds, Placement, Session
from fuseline_planner.verification.compare import UNRELATED, nudged, output_errors
from fuseline_planner.verification.sensitivity import Sensitivity, sensitivity
from fuseline_planner.verification.workbench import Workbench

_SCALES = (Scale(1, 7), Scale(3, 37), Scale(2, 13, past=6))
_SECONDS = 20.0  # for the source to run them all
_LOOP_SECONDS = 60.0  # for one sample, where it could go on for ever; a request's default deadline
_REDRAWS = 2  # more requests like each, where a near tie could spoil it


@dataclass(frozen=True)
class Reference:
    # The requests in one group are alike, so that a defect shows in them all, and a tie in few.
    groups: list[list[TimedRun]]
    sensitivity: Sensitivity
    nudged_floor: dict[str, float]  # by output: with the inputs moved by one ulp
    fused_floor: dict[str, float]  # by output: with ONNX Runtime's own fusions
    note: str | None

    @property
    def requests(self) -> list[TimedRun]:
        return [request for group in self.groups for request in group]

    def under(self, padding: Padding | None) -> Self:
        """With zeros where a model that skips padding gives them."""
        groups = [
            [replace(one, outputs=zeroed(one.outputs, one.feeds, padding)) for one in group]
            for group in self.groups
        ]
        return replace(self, groups=groups)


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
    generated = RequestGenerator(bench.graph, bench.sizer, source)
    loops = any(node.op_type == "Loop" for node in bench.graph.model.graph.all_nodes())
    patience = _LOOP_SECONDS if loops else threading.TIMEOUT_MAX
    answered = [_answer_sample(source, feeds, n, patience) for n, feeds in enumerate(samples, 1)]
    admitted = [request for request in answered if bench.sizer.admits(shapes_of(request.feeds))]
    firsts = admitted or generated.across(_SCALES, _SECONDS)
    notes = []
    if len(admitted) < len(samples):
        notes.append(
            f"{len(samples) - len(admitted)} of the samples break what the plan assumes; "
            "the source model serves such requests"
        )
    if not firsts:
        notes.append(
            f"the source ran on no generated input ({generated.last_failure}); "
            "send a sample to have the whole model verified"
        )

    rng = np.random.default_rng(0)
    nudged_floor = _floor(source, firsts, [nudged(request.feeds, rng, 0) for request in firsts])
    groups = [[request] for request in firsts]
    if any(nudged_floor.get(name, 0) < bench.tolerance for name in traits.stepped - traits.erratic):
        for group in groups:
            group += islice(generated.like(group[0].feeds), _REDRAWS)
    del source, generated
    try:
        stock = Session(bench.source, bench.placement) if firsts else None
    except SessionFailure:
        stock = None
    fused_floor = _floor(stock, firsts, [request.feeds for request in firsts])
    return Reference(groups, traits, nudged_floor, fused_floor, "; ".join(notes) or None)


def _answer_sample(source: Session, feeds: Feeds, number: int, patience: float) -> TimedRun:
    try:
        return timed_run(source, feeds, patience)
    except Terminated:
        raise InvalidSample(
            f"the model was still running sample {number} after {patience:g} s;"
            " send one on which its Loop ends sooner"
        ) from None
    except (SessionFailure, OutOfMemory) as failure:
        raise InvalidSample(f"the model can't run sample {number}: {failure}") from failure


def _floor(
    session: Session | None, requests: list[TimedRun], inputs: list[Feeds]
) -> dict[str, float]:
    floor: dict[str, float] = {}
    for request, feeds in zip(requests, inputs, strict=True):
        errors = dict.fromkeys(request.outputs, UNRELATED)
        try:
            if session is not None:
                errors = output_errors(timed_run(session, feeds).outputs, request.outputs)
        except (OutOfMemory, Terminated):
            continue
        except SessionFailure:
            pass
        floor = {name: max(error, floor.get(name, 0)) for name, error in errors.items()}
    return floor
