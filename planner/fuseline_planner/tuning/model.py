"""Times the whole planned model against stock ONNX Runtime, and has the faster one serve."""

import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fuseline_planner.contract.errors import OutOfMemory
from fuseline_planner.contract.plan import Speedup
from fuseline_planner.decisions.decision import Decision, Decisions, all_declined, applied
from fuseline_planner.partition.partitions import Partition
from fuseline_planner.probes.model_inputs import shapes_of
from fuseline_planner.probes.requests import RequestGenerator
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Feeds, Session
from fuseline_planner.tuning.scales import LARGE, SMALL
from fuseline_planner.tuning.timing import MODEL_MARGIN, PairedTimes, time_interleaved
from fuseline_planner.verification.model import Verified, journal_key, verify_model
from fuseline_planner.verification.reference import Reference
from fuseline_planner.verification.workbench import Workbench

_TIMING_SECONDS = 1.0
_PATIENCE_SECONDS = 20.0  # for one request, while the rounds are too few or too noisy for a verdict
_LONGEST_SECONDS = 3.0  # for one large request, as guessed from the small one

_STOCK_WON = "stock ONNX Runtime ran the whole model faster than the planned one"
_LAYOUT_LOST = (
    "the whole model is faster without this kernel, which makes ONNX Runtime leave the blocked"
    " layout of its convolutions"
)


def open_stock(bench: Workbench) -> Session:
    """With all its optimisations, even where the planned model has to run without them."""
    return Session(bench.source, bench.settings)


def time_pair(planned: Session, stock: Session, feeds: Feeds, seconds: float) -> PairedTimes:
    runs = [planned.bound(feeds), stock.bound(feeds)]
    return PairedTimes(*time_interleaved(runs, seconds, patience=_PATIENCE_SECONDS))


def small_and_large(bench: Workbench) -> list[Feeds]:
    source = Session(bench.source, bench.settings.literal())
    scales = (SMALL, LARGE[bench.policy.backend.kind])
    found = RequestGenerator(bench.graph, bench.sizer, source).across(scales, _LONGEST_SECONDS)
    return [request.feeds for request in found]


def stock_wins(timings: Sequence[PairedTimes]) -> bool:
    """It wins beyond the noise at some shape, and on the geometric mean of them all."""
    ratio = math.prod(one.planned.best / one.stock.best for one in timings)
    wins_somewhere = any(one.verdict == "slower" for one in timings)
    return wins_somewhere and ratio > (1 + MODEL_MARGIN) ** len(timings)


def tune_model(
    bench: Workbench, verified: Verified, reference: Reference, path: Path, samples: Sequence[Feeds]
) -> tuple[Verified, tuple[Speedup, ...]]:
    """Leaves the faster model at `path`. The speed-ups are the planned one's, whichever serves."""
    try:
        requests = _smallest_and_largest(bench, samples) or small_and_large(bench)
    except (OutOfMemory, SessionFailure):
        return verified, ()
    tuner = _ModelTuner(bench, reference, path, requests)
    verified = tuner.with_fastest_layout(verified)
    timings = tuner.time_against(verified, partial(open_stock, bench))
    if stock_wins(timings) and not bench.packing:  # what skipping saves depends on the traffic
        verified = tuner.with_stock(verified)
    timed = zip(timings, requests, strict=False)
    return verified, tuple(times.speedup(shapes_of(feeds)) for times, feeds in timed)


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
        self, verified: Verified, open_other: Callable[[], Session]
    ) -> list[PairedTimes]:
        """The model at the path, on each request up to the first that does not run."""
        journal, key = self.bench.journal, f"timing {journal_key(verified.decisions)}"
        if journal.crashed(key):
            return []
        timings = []
        try:
            other = open_other()
            with journal.running(key):
                planned = Session(self.path, verified.settings, our_kernels=True)
                for feeds in self.requests:
                    timings.append(time_pair(planned, other, feeds, _TIMING_SECONDS))
        except (OutOfMemory, SessionFailure):
            pass
        return timings

    def with_fastest_layout(self, verified: Verified) -> Verified:
        """ONNX Runtime reorders an image on each side of our kernel, which no partition shows."""
        among = _among_convolutions(self.bench, verified.decisions)
        without = verified.decisions | dict.fromkeys(
            among, Decision.declined("slower", _LAYOUT_LOST)
        )
        if not (among and applied(without)):  # with nothing else of ours, stock is that model
            return verified
        with tempfile.TemporaryDirectory(prefix="fuseline-") as folder:
            self.bench.write(without, other := Path(folder, "model.onnx"))
            opened = partial(Session, other, verified.settings, our_kernels=True)
            timings = self.time_against(verified, opened)
        return self._verify(without) if stock_wins(timings) else verified

    def with_stock(self, planned: Verified) -> Verified:
        """Where the source is right only without ONNX Runtime's fusions, it must win that way."""
        stock = self._verify(all_declined(planned.decisions, "slower", _STOCK_WON))
        if stock.settings == self.bench.settings:
            return stock
        self.bench.write(planned.decisions, self.path)
        unfused = partial(Session, self.bench.source, stock.settings)
        if not stock_wins(self.time_against(planned, unfused)):
            return planned
        self.bench.write(stock.decisions, self.path)
        return stock

    def _verify(self, decisions: Decisions) -> Verified:
        return verify_model(self.bench, decisions, self.reference, self.path)


def _among_convolutions(bench: Workbench, decisions: Decisions) -> list[Partition]:
    """Our elementwise kernels on images, in a model whose convolutions ONNX Runtime runs."""
    states = (made.state for part, made in decisions.items() if part.engine == "convolution")
    if bench.policy.backend.kind != "cpu" or "inherited" not in states:
        return []
    return [
        part
        for part in applied(decisions)
        if part.engine == "elementwise" and len(bench.graph.values[part.outputs[0]].shape) == 4
    ]
