"""Finds requests that the source model can run."""

import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from fuseline_kernels.tensors import Sizes
from fuseline_planner.contract.errors import OutOfMemory, Terminated
from fuseline_planner.contract.plan import Shapes
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.probes.lifelike import lifelike
from fuseline_planner.probes.model_inputs import model_inputs, shapes_of
from fuseline_planner.probes.sizes import Scale, Sizer
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Feeds, Outputs, Session, Stop

_PATIENCE_SECONDS = 30  # generated inputs can make a Loop run for ever
_ATTEMPTS = 24


@dataclass(frozen=True, eq=False)
class TimedRun:
    feeds: Feeds
    outputs: Outputs
    seconds: float


def timed_run(session: Session, feeds: Feeds, patience: float = _PATIENCE_SECONDS) -> TimedRun:
    stop, start = Stop(), time.perf_counter()
    timer = threading.Timer(patience, stop.set)
    timer.start()
    try:
        return TimedRun(feeds, session.run(feeds, stop=stop), time.perf_counter() - start)
    finally:
        timer.cancel()


class RequestGenerator:
    def __init__(
        self, graph: SemanticGraph, sizer: Sizer, source: Session, *, is_lifelike: bool = False
    ) -> None:
        self._graph, self._sizer, self._source = graph, sizer, source
        self._is_lifelike = is_lifelike
        self._rng = np.random.default_rng(0)
        self._too_slow = False
        self.last_failure = "the shape of an input is unknown"

    def near(self, scale: Scale) -> TimedRun | None:
        """One at the nearest sizes that the source can run."""
        attempts = islice(self._sizer.attempts(scale, self._graph.model.graph), _ATTEMPTS)
        return next(filter(None, map(self._draw, attempts)), None)

    def across(self, scales: Sequence[Scale], seconds: float) -> list[TimedRun]:
        """One near the first scale, and near each other one that is likely to fit in `seconds`."""
        found: dict[str, TimedRun] = {}
        pace = 0.0
        for scale in scales:
            sizes = next(self._sizer.attempts(scale, self._graph.model.graph), None)
            if found and sizes is not None and pace * self._sizer.volume(sizes) > seconds:
                continue
            if request := self.near(scale):
                shapes = shapes_of(request.feeds)
                found.setdefault(repr(shapes), request)
                pace = request.seconds / self._sizer.volume(self._sizer.read(shapes))
                seconds -= request.seconds
        return list(found.values())

    def like(self, feeds: Feeds) -> Iterator[TimedRun]:
        """More of the same shapes, for as long as the source runs them."""
        shapes = shapes_of(feeds)
        while request := self._draw(self._sizer.read(shapes), shapes):
            yield request

    def _draw(self, sizes: Sizes, shapes: Shapes | None = None) -> TimedRun | None:
        feeds = None if self._too_slow else model_inputs(self._graph, sizes, self._rng, shapes)
        if feeds and self._is_lifelike:
            feeds = lifelike(feeds)
        try:
            return None if feeds is None else timed_run(self._source, feeds)
        except (SessionFailure, OutOfMemory) as failure:
            self.last_failure = str(failure)
        except Terminated:
            self._too_slow = True
            self.last_failure = f"a run took more than {_PATIENCE_SECONDS} seconds"
        return None
