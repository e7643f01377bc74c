"""Times the whole planned model against stock ONNX Runtime."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fuseline_planner.contract.errors import OutOfMemory
from fuseline_planner.contract.plan import Speedup
from fuseline_planner.probes.model_inputs import shapes_of
from fuseline_planner.probes.requests import RequestGenerator
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Feeds, Session
from fuseline_planner.tuning.race import MODEL_MARGIN, Times, race
from fuseline_planner.tuning.scales import LARGE, SMALL
from fuseline_planner.verification.model import Verified, journal_key
from fuseline_planner.verification.workbench import Workbench

_RACE_SECONDS = 1.0
_LONGEST_SECONDS = 3.0  # for one large request, as guessed from the small one


@dataclass(frozen=True)
class Lap:
    feeds: Feeds
    planned: Times
    stock: Times

    @property
    def speedup(self) -> Speedup:
        return Speedup(
            shapes=shapes_of(self.feeds),
            stock_ms=self.stock.milliseconds,
            planned_ms=self.planned.milliseconds,
        )


def lap(planned: Session, stock: Session, feeds: Feeds, seconds: float) -> Lap:
    return Lap(feeds, *race([planned.bound(feeds), stock.bound(feeds)], seconds))


def small_and_large(requests: RequestGenerator, kind: str) -> list[Feeds]:
    return [request.feeds for request in requests.across((SMALL, LARGE[kind]), _LONGEST_SECONDS)]


def race_stock(
    bench: Workbench, verified: Verified, path: Path, samples: Sequence[Feeds]
) -> list[Lap]:
    """At the smallest and the largest of the client's samples, if there are any."""
    key = f"timing {journal_key(verified.decisions)}"
    if bench.journal.crashed(key):
        return []
    laps = []
    try:
        stock = Session(bench.source, verified.placement)
        by_size = sorted(samples, key=lambda feeds: sum(array.size for array in feeds.values()))
        requests = by_size[:: max(1, len(by_size) - 1)] or small_and_large(
            RequestGenerator(bench.graph, bench.sizer, stock), bench.policy.backend.kind
        )
        with bench.journal.running(key):
            planned = Session(path, verified.placement, our_kernels=True)
            for feeds in requests:
                laps.append(lap(planned, stock, feeds, _RACE_SECONDS))
    except (OutOfMemory, SessionFailure):
        pass  # what does not run is not timed
    return laps


def stock_wins(laps: Sequence[Lap]) -> bool:
    """It wins beyond the noise at some shape, and on the geometric mean of them all."""
    ratio = math.prod(one.planned.best / one.stock.best for one in laps)
    return any(one.stock.beats(one.planned, MODEL_MARGIN) for one in laps) and ratio > (
        1 + MODEL_MARGIN
    ) ** len(laps)
