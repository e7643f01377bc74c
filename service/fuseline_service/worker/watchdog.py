"""A worker's own watch on its runs and its memory. It polls, so that no run pays for it."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import psutil

from fuseline_service.worker.abandoned import AbandonedRuns
from fuseline_service.worker.heap import trim_heap
from fuseline_service.worker.messages import Exit, Run

if TYPE_CHECKING:
    from fuseline_service.worker.runner import Stop

_TICK_SECONDS = 0.05
_SLACK_BYTES = 64 << 20


class Watchdog:
    """Stops a run that nobody waits for, or that takes the worker past its resident memory."""

    def __init__(self, abandoned: AbandonedRuns, max_bytes: int) -> None:
        self._abandoned, self._max_bytes = abandoned, max_bytes
        self._process = psutil.Process()
        self._release: Callable[[], None] | None = None
        self._settled = 0  # resident bytes after the last trim, or less if seen since
        self.watched: tuple[Run, Stop] | None = None
        self.too_large = 0  # the ticket of the last run that was stopped for its memory
        threading.Thread(target=self._watch, daemon=True).start()

    def loaded(self, release: Callable[[], None]) -> None:
        """`release` frees what the model keeps between runs."""
        self._release, self._settled = release, self._resident()
        self.keep_within_limit()

    def is_due(self, run: Run) -> bool:
        return time.monotonic() > run.deadline or run.ticket in self._abandoned

    def relieve(self) -> bool:
        """Frees cached memory if the worker is over its limit. Returns False if it still is."""
        if self._resident() <= self._max_bytes:
            return True
        self._trim()
        return self._settled <= self._max_bytes

    def rest(self, *, on_gpu: bool) -> None:
        """Frees memory when idle. A GPU model always does: resident memory omits the card's."""
        if on_gpu or self._resident() > self._settled + _SLACK_BYTES:
            self._trim()

    def keep_within_limit(self) -> None:
        if not self.relieve():
            os._exit(Exit.TOO_LARGE)

    def _watch(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            watched, resident = self.watched, self._resident()
            if resident > self._max_bytes:
                self._end(watched)
            if watched and self.is_due(watched[0]):
                watched[1].set()
            self._settled = min(self._settled, resident)

    def _end(self, watched: "tuple[Run, Stop] | None") -> None:
        """A run can only stop between two nodes. If it has not in one tick, the worker exits."""
        if self._release is None:
            os._exit(Exit.TOO_LARGE)
        if watched and watched is self.watched:
            run, stop = watched
            if self.too_large == run.ticket:
                os._exit(Exit.TOO_LARGE)
            self.too_large = run.ticket
            stop.set()

    def _trim(self) -> None:
        assert self._release
        with suppress(Exception):  # the worker must go on, and the limit still holds
            self._release()
        trim_heap()
        self._settled = self._resident()

    def _resident(self) -> int:
        return self._process.memory_info().rss
