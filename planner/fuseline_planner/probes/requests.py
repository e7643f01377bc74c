"""Finds requests that the source model can run."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from fuseline_kernels.tensors import Sizes
from fuseline_planner.errors import OutOfMemory, Terminated
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.probes.model_inputs import model_inputs
from fuseline_planner.probes.sizes import Scale, Sizer
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Feeds, Outputs, Session, Stop

_PATIENCE_SECONDS = 30  # made-up numbers can send a Loop round for ever
_ATTEMPTS = 24


@dataclass(frozen=True)
class Answered:
    feeds: Feeds
    outputs: Outputs


def answer(session: Session, feeds: Feeds) -> Answered:
    stop = Stop()
    timer = threading.Timer(_PATIENCE_SECONDS, stop.set)
    timer.start()
    try:
        return Answered(feeds, session.run(feeds, stop=stop))
    finally:
        timer.cancel()


class Requests:
    def __init__(self, graph: SemanticGraph, sizer: Sizer, source: Session) -> None:
        self._graph, self._sizer, self._source = graph, sizer, source
        self._rng = np.random.default_rng(0)
        self._too_slow = False
        self.last_failure = "the shape of an input is unknown"

    def near(self, scale: Scale) -> Iterator[Answered]:
        """Any number of draws at the nearest sizes that the source can run; none if it can't."""
        for sizes in islice(self._sizer.attempts(scale, self._graph.model.graph), _ATTEMPTS):
            drawn = False
            while (answered := self._draw(sizes)) is not None:
                drawn = True
                yield answered
            if drawn:
                return

    def _draw(self, sizes: Sizes) -> Answered | None:
        feeds = None if self._too_slow else model_inputs(self._graph, sizes, self._rng)
        try:
            return None if feeds is None else answer(self._source, feeds)
        except (SessionFailure, OutOfMemory) as failure:
            self.last_failure = str(failure)
        except Terminated:
            self._too_slow = True
            self.last_failure = f"a run took more than {_PATIENCE_SECONDS} seconds"
        return None
