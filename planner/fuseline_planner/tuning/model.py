"""Times the whole planned model against stock ONNX Runtime, and has the faster one serve."""

import math
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

from fuseline_planner.contract.errors import OutOfMemory, UnsupportedModel
from fuseline_planner.contract.plan import Speedup
from fuseline_planner.decisions.decision import (
    Decision,
    Decisions,
    all_declined,
    applied,
    by_signature,
)
from fuseline_planner.decisions.fused_nodes import declined_together, fused_attention
from fuseline_planner.partition.partitions import Partition
from fuseline_planner.probes.model_inputs import shapes_of
from fuseline_planner.runtime.card_session import CardSession, open_as_served
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Feeds, Outputs, Session
from fuseline_planner.tuning.scales import LARGE, SMALL
from fuseline_planner.tuning.timing import MODEL_MARGIN, PairedTimes, time_interleaved
from fuseline_planner.verification.model import Verified, journal_key, verify_model
from fuseline_planner.verification.reference import Reference
from fuseline_planner.verification.workbench import Workbench

Served: TypeAlias = Session | CardSession

_TIMING_SECONDS = 1.0
_PATIENCE_SECONDS = 20.0  # for one request, while the rounds are too few or too noisy for a verdict
_LONGEST_SECONDS = 3.0  # for one large request, as guessed from the small one
_TRIALS_SECONDS = 60.0  # for trying the model without its slow kernels
_SLOW_MARGIN = 0.1  # by which a kernel must lose alone, for the model to be tried without it
_LEAST_LOSS = 0.01  # and the share of all the kernels' time that it must lose

_SLOW_AT_SIZE = "the whole model is faster at the large shape with ONNX Runtime's own version"
_STOCK_WON = "stock ONNX Runtime ran the whole model faster than the planned one"
_LAYOUT_LOST = (
    "the whole model is faster without this kernel, which makes ONNX Runtime leave the blocked"
    " layout of its convolutions"
)
_CACHE_LOST = (
    "on the samples, the whole model is faster with ONNX Runtime's GroupQueryAttention, which"
    " copies its cache less often"
)


def open_stock(bench: Workbench) -> Served:
    """With all its optimisations, even where the planned model has to run without them."""
    return open_as_served(bench.upload or bench.source, bench.settings.stock())


def warmed(session: Served, feeds: Feeds) -> Callable[[], Outputs]:
    """One request as a worker runs it: on a card, with its copies, and from a graph if it may."""
    if isinstance(session, CardSession):
        session.prepare(feeds)
    return partial(session.run, feeds)


def time_pair(planned: Served, stock: Served, feeds: Feeds, seconds: float) -> PairedTimes:
    runs = [warmed(planned, feeds), warmed(stock, feeds)]
    return PairedTimes(*time_interleaved(runs, seconds, patience=_PATIENCE_SECONDS))


def small_and_large(bench: Workbench) -> list[Feeds]:
    source = Session(bench.source, bench.settings.literal())
    scales = (SMALL, LARGE[bench.policy.backend.kind])
    found = bench.generator(source).across(scales, _LONGEST_SECONDS)
    return [request.feeds for request in found]


def stock_wins(timings: Sequence[PairedTimes]) -> bool:
    """Whether stock wins beyond the noise at some shape, and on the geometric mean of all."""
    wins_somewhere = any(one.verdict == "slower" for one in timings)
    return wins_somewhere and _ratio(timings) > (1 + MODEL_MARGIN) ** len(timings)


def worth_dropping(timings: Sequence[PairedTimes]) -> bool:
    """The model without a kernel wins at the largest shape, by more than it loses at the others.

    It may lose much there, for a node of ONNX Runtime's can cost a model its CUDA graphs.
    """
    return bool(timings) and timings[-1].verdict == "slower" and _ratio(timings) > 1


def slow_signatures(decisions: Decisions) -> list[list[Partition]]:
    """Those that lost to ONNX Runtime's own nodes at the large shape, the greatest loss first."""
    total = sum(made.timing.get("large_ms", 0) for made in applied(decisions).values())
    losses = []
    for group in by_signature(decisions):
        timing = decisions[group[0]].timing
        ours, theirs = timing.get("large_ms", 0), timing.get("large_stock_ms", math.inf)
        loss = len(group) * (ours - theirs)
        if ours > theirs * (1 + _SLOW_MARGIN) and loss >= _LEAST_LOSS * total:
            losses.append((loss, group))
    return [group for _, group in sorted(losses, key=lambda pair: pair[0], reverse=True)]


def _ratio(timings: Sequence[PairedTimes]) -> float:
    return math.prod(one.planned.best / one.stock.best for one in timings)


def tune_model(
    bench: Workbench, verified: Verified, reference: Reference, path: Path, samples: Sequence[Feeds]
) -> tuple[Verified, tuple[Speedup, ...]]:
    """Leaves the faster model at `path`. The speed-ups are the planned one's, whichever serves."""
    try:
        requests = _smallest_and_largest(bench, samples) or small_and_large(bench)
    except (OutOfMemory, SessionFailure):
        return verified, ()
    tuner = _ModelTuner(bench, reference, path, requests)
    if bench.policy.backend.kind == "cuda":
        verified = tuner.without_slow_kernels(verified)
    else:
        # ONNX Runtime reorders an image on each side of our kernel, which no partition shows.
        among = _among_convolutions(bench, verified.decisions)
        verified = tuner.without_if_faster(verified, among, _LAYOUT_LOST)
        if samples:  # made-up requests have no past, and ours is the faster at a prompt
            verified = tuner.without_if_faster(verified, _cached(verified.decisions), _CACHE_LOST)
    timings = tuner.time_against(verified, partial(open_stock, bench))
    if stock_wins(timings) and not bench.packing:  # what skipping saves depends on the traffic
        verified = tuner.with_stock(verified)
    timed = zip(timings, map(shapes_of, requests), strict=False)
    return verified, tuple(times.speedup(shapes, bench.stock_form) for times, shapes in timed)


def _smallest_and_largest(bench: Workbench, samples: Sequence[Feeds]) -> list[Feeds]:
    """Of the samples that the planned model would serve itself."""
    admitted = (feeds for feeds in samples if bench.sizer.admits(shapes_of(feeds)))
    by_size = sorted(admitted, key=lambda feeds: sum(array.size for array in feeds.values()))
    return by_size[:: max(1, len(by_size) - 1)]


@dataclass(frozen=True)
class _ModelTuner:
    bench: Workbench
    reference: Reference
    path: Path
    requests: Sequence[Feeds]

    def time_against(
        self, verified: Verified, open_other: Callable[[], Served]
    ) -> list[PairedTimes]:
        """The model at the path, on each request up to the first that does not run."""
        journal, key = self.bench.journal, f"timing {journal_key(verified.decisions)}"
        if journal.crashed(key):
            return []
        timings = []
        try:
            other = open_other()
            with journal.running(key):
                planned = open_as_served(self.path, verified.settings, our_kernels=True)
                for feeds in self.requests:
                    timings.append(time_pair(planned, other, feeds, _TIMING_SECONDS))
        except (OutOfMemory, SessionFailure, UnsupportedModel):
            pass
        return timings

    def without_if_faster(
        self, verified: Verified, partitions: Sequence[Partition], reason: str
    ) -> Verified:
        """For kernels whose cost lies in the nodes of ONNX Runtime's that they need around them."""
        lost = dict.fromkeys(partitions, Decision.declined("slower", reason))
        without = declined_together(verified.decisions | lost)
        if not (lost and applied(without)):  # with nothing else of ours, stock is that model
            return verified
        return self._verify(without) if stock_wins(self._trial(verified, without)) else verified

    def without_slow_kernels(self, verified: Verified) -> Verified:
        """Times the whole model without each slow kernel, which may add conversions and copies.

        A loss too small for a verdict is carried into the next trial, so that several can add up.
        """
        deadline, packing = time.monotonic() + _TRIALS_SECONDS, self.bench.packing
        declined, carried = Decision.declined("slower", _SLOW_AT_SIZE), Decisions()
        for group in slow_signatures(verified.decisions):
            if time.monotonic() > deadline or (packing and packing.packs(group[0])):
                continue
            lost = replace(declined, timing=verified.decisions[group[0]].timing)
            dropped = carried | dict.fromkeys(group, lost)
            without = declined_together(verified.decisions | dropped)
            timings = self._trial(verified, without) if applied(without) else []
            if len(timings) < len(self.requests):
                continue
            if worth_dropping(timings):
                verified, carried = self._verify(without), {}
            elif _ratio(timings) > 1:
                carried = dropped
        return verified

    def _trial(self, verified: Verified, other: Decisions) -> list[PairedTimes]:
        """The model at the path, with the one that `other` describes in the place of stock."""
        with tempfile.TemporaryDirectory(prefix="fuseline-") as folder:
            self.bench.write(other, path := Path(folder, "model.onnx"))
            opened = partial(open_as_served, path, verified.settings, our_kernels=True)
            return self.time_against(verified, opened)

    def with_stock(self, planned: Verified) -> Verified:
        """The source must win as it would serve: perhaps not as uploaded, or without fusions."""
        stock = self._verify(all_declined(planned.decisions, "slower", _STOCK_WON))
        if stock.settings == self.bench.settings and not self.bench.upload:
            return stock
        self.bench.write(planned.decisions, self.path)
        unfused = partial(open_as_served, self.bench.source, stock.settings)
        if not stock_wins(self.time_against(planned, unfused)):
            return planned
        self.bench.write(stock.decisions, self.path)
        return stock

    def _verify(self, decisions: Decisions) -> Verified:
        return verify_model(self.bench, decisions, self.reference, self.path)


def _cached(decisions: Decisions) -> list[Partition]:
    """Our attention, where it stands for a GroupQueryAttention."""
    fused = ((part, fused_attention(part)) for part in applied(decisions))
    return [part for part, found in fused if found and found.node.op_type == "GroupQueryAttention"]


def _among_convolutions(bench: Workbench, decisions: Decisions) -> list[Partition]:
    """Our elementwise kernels on images, in a model whose convolutions ONNX Runtime runs."""
    states = (made.state for part, made in decisions.items() if part.engine == "convolution")
    if "inherited" not in states:
        return []
    return [
        part
        for part in applied(decisions)
        if part.engine == "elementwise" and len(bench.graph.values[part.outputs[0]].shape) == 4
    ]
