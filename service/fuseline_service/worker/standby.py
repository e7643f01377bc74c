"""A session that loads when it is needed, and unloads when it has been idle."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fuseline_planner.runtime.card_session import CardSession
from fuseline_planner.runtime.cuda_graphs import CAPTURE_LOCK
from fuseline_planner.runtime.sessions import Feeds, Session
from fuseline_service.worker.heap import trim_heap


class Standby:
    def __init__(self, load: Callable[[], Session | CardSession], idle_seconds: float) -> None:
        self._load, self._idle_seconds = load, idle_seconds
        self._lock = threading.Lock()
        self._session: Session | CardSession | None = None
        self._timer: threading.Timer | None = None

    @contextmanager
    def use(self) -> Iterator[Session | CardSession]:
        with self._lock:
            session = self._session = self._session or self._load()
        try:
            yield session
        finally:
            with self._lock:
                self._cancel_timer()
                self._timer = threading.Timer(self._idle_seconds, self.unload)
                self._timer.daemon = True
                self._timer.start()

    def trim(self, feeds: Feeds) -> None:
        if session := self._session:
            session.trim(feeds)

    def unload(self) -> None:
        """A run in progress keeps its session until it ends."""
        with CAPTURE_LOCK, self._lock:
            self._cancel_timer()
            self._session = None
        trim_heap()

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
