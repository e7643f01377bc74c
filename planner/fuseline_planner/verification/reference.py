"""The source model's answers, and its noise floor: how much two correct runs differ."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

from fuseline_planner.bounds.explain import explain_sizes
from fuseline_planner.bounds.find import find_bounds
from fuseline_planner.contract.batching import Padding
from fuseline_planner.contract.errors import (
    InvalidSample,
    OutOfMemory,
    Terminated,
)
from fuseline_planner.partition.partitions import Partition
from fuseline_planner.probes.model_inputs import shapes_of
from fuseline_planner.probes.requests import TimedRun, timed_run
from fuseline_planner.probes.sizes import Scale
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.padding import zeroed
from fuseline_planner.runtime.sessions import Feeds, Outputs, Session
from fuseline_planner.verification import noise_floor
from fuseline_planner.verification.compare import output_errors
from fuseline_planner.verification.int8_errors import int8_errors
from fuseline_planner.verification.noise_floor import Floor, highest
from fuseline_planner.verification.sensitivity import Sensitivity, sensitivity
from fuseline_planner.verification.tolerance import bound, says_nothing
from fuseline_planner.verification.workbench import Workbench

_SCALES = (Scale(1, 7), Scale(3, 37), Scale(2, 13, past=6))
# What int8 loses on a few tokens varies severalfold, and a made-up cache is like no real one.
_INT8_SCALES = (Scale(3, 37), Scale(2, 59))
_SECONDS = 20.0  # for the source to run them all
_LOOP_SECONDS = 60.0  # for one sample, where it could go on for ever; a request's default deadline
_REDRAWS = 2  # more requests like each, where a near tie could spoil it


@dataclass(frozen=True)
class Reference:
    # The requests in one group are alike, so that a defect shows in them all, and a tie in few.
    groups: list[list[TimedRun]]
    sensitivity: Sensitivity
    nudged_floor: Floor  # with numbers moved as rounding moves them
    fused_floor: Floor  # with ONNX Runtime's own fusions
    note: str | None
    at_int8: bool = False
    padding: Padding | None = None

    @property
    def requests(self) -> list[TimedRun]:
        return [request for group in self.groups for request in group]

    def errors(self, outputs: Outputs, request: TimedRun) -> dict[str, float]:
        """Of each output, in an answer to one of the requests."""
        if self.at_int8:
            return int8_errors(outputs, request.outputs, request.feeds, self.padding)
        return output_errors(outputs, request.outputs)

    def floor(self, name: str, tolerance: float) -> float:
        """The noise floor of an output."""
        nudged, fused = self.nudged_floor.get(name, 0), self.fused_floor.get(name, 0)
        # Fusions that move an output much further than rounding does are wrong, not noisy. But
        # after a quantiser they round elsewhere, and after a random operator they draw anew.
        is_noise = name in self.sensitivity.quantised | self.sensitivity.random
        return max(nudged, fused) if is_noise or fused <= bound(tolerance, nudged) else nudged

    def with_floor(self, floor: Floor) -> Self:
        """With one more measurement of what rounding does."""
        return replace(self, nudged_floor=highest([self.nudged_floor, floor]))

    def with_note(self, note: str) -> Self:
        return replace(self, note="; ".join(filter(None, [self.note, note])))

    def under(self, padding: Padding | None) -> Self:
        """With zeros where a model that skips padding gives them."""
        groups = [
            [replace(one, outputs=zeroed(one.outputs, one.feeds, padding)) for one in group]
            for group in self.groups
        ]
        return replace(self, groups=groups, padding=padding)


def take_reference(bench: Workbench, samples: Sequence[Feeds]) -> Reference:
    traits = sensitivity(bench.graph)
    source = Session(bench.source, bench.settings.literal())
    generated = bench.generator(source)
    loops = any(node.op_type == "Loop" for node in bench.graph.model.graph.all_nodes())
    patience = _LOOP_SECONDS if loops else threading.TIMEOUT_MAX
    given = [_run_sample(bench, source, feeds, n, patience) for n, feeds in enumerate(samples, 1)]
    admitted = [request for request in given if bench.sizer.admits(shapes_of(request.feeds))]
    firsts = admitted or generated.across(_INT8_SCALES if bench.at_int8 else _SCALES, _SECONDS)
    notes = []
    if refused := [request for request in given if request not in admitted]:
        cause = _wrong_sizes(bench, refused[0].feeds)
        notes.append(
            f"{len(refused)} of the samples break what the plan assumes{cause and f' ({cause})'}; "
            "the source model serves such requests"
        )
    if not firsts:
        notes.append(
            "the whole model was not compared, because the source failed on every generated input "
            f"({generated.last_failure}); send a sample to have it compared"
        )

    floor = noise_floor.with_nudged_inputs(bench, source, firsts)
    groups = [[request] for request in firsts]
    if not all(says_nothing(bench.tolerance, floor.get(n, 0)) for n in traits.discontinuous):
        for group in groups:
            group += islice(generated.like(group[0].feeds), _REDRAWS)
    del source, generated  # one copy of the weights at a time
    floor = highest([floor, noise_floor.with_nudged_first_floats(bench, firsts)])
    fused_floor = noise_floor.with_ort_fusions(bench, firsts) if firsts else {}
    return Reference(groups, traits, floor, fused_floor, "; ".join(notes) or None, bench.at_int8)


def remeasured(
    bench: Workbench,
    reference: Reference,
    suspects: Sequence[TimedRun],
    partitions: Iterable[Partition] = (),
) -> Reference:
    """With a closer look at the noise floor. It costs more, so it waits for a disagreement."""
    requests = list(dict.fromkeys([*(group[0] for group in reference.groups), *suspects]))
    quantised = reference.sensitivity.quantised
    floor = noise_floor.with_nudged_partitions(bench, partitions, requests, quantised)
    return reference.with_floor(floor)


def _run_sample(
    bench: Workbench, source: Session, feeds: Feeds, number: int, patience: float
) -> TimedRun:
    try:
        return timed_run(source, feeds, patience)
    except Terminated:
        raise InvalidSample(
            f"the model was still running sample {number} after {patience:g} s;"
            " send one on which its Loop ends sooner"
        ) from None
    except (SessionFailure, OutOfMemory) as failure:
        told = "; ".join(filter(None, [_wrong_sizes(bench, feeds), str(failure)]))
        raise InvalidSample(f"the model can't run sample {number}: {told}") from failure


def _wrong_sizes(bench: Workbench, feeds: Feeds) -> str:
    return explain_sizes(find_bounds(bench.graph), shapes_of(feeds))
