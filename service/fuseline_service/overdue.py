"""One timer for all requests, so that a quick one pays for no timer of its own."""

import asyncio
from collections.abc import Callable

TICK_SECONDS = 0.02


class _Overdue:
    """Calls each added action at the next tick, unless it is discarded first."""

    def __init__(self) -> None:
        self._actions: set[Callable[[], object]] = set()
        self._ticking = False
        self.discard = self._actions.discard

    def add(self, action: Callable[[], object]) -> None:
        self._actions.add(action)
        if not self._ticking:
            self._ticking = True
            asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._ticking = False
        while self._actions:
            self._actions.pop()()


overdue = _Overdue()  # a service has one event loop
