"""Whether a version's workers keep crashing, and whether our kernels are to blame."""

import asyncio
import time
from collections import deque

from fuseline_planner.contract.plan import Fallback
from fuseline_service.errors import ServiceError
from fuseline_service.serving.worker import Crash, Worker, WorkerLost

_CRASHES = 3
_WINDOW_SECONDS = 600
_TRIAL_SECONDS = 60


class Crashes:
    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=_CRASHES)
        self._suspect: Crash | None = None

    @property
    def recent(self) -> int:
        return sum(time.monotonic() - each < _WINDOW_SECONDS for each in self._times)

    def add(self, crash: Crash) -> None:
        self._times.append(time.monotonic())
        # A worker that had nothing to do was in none of our kernels.
        if self.recent == _CRASHES and (crash.loading or crash.run):
            self._suspect = crash
            self._times.clear()

    def take_suspect(self) -> Crash | None:
        """Return the crash that reached the limit, and forget it."""
        suspect, self._suspect = self._suspect, None
        return suspect


async def replay_on_source(crash: Crash, source: Worker) -> Fallback | None:
    """Replay the run that crashed on the source model. If that survives, blame our kernels."""
    if crash.run:
        source.send(*crash.run, time.monotonic() + _TRIAL_SECONDS, fall_back=False)
        try:
            async with asyncio.timeout(_TRIAL_SECONDS):
                answer = await source.receive()
        except (WorkerLost, TimeoutError):
            return None
        # A run that was cut short may not have come to the place of the crash.
        if isinstance(answer, ServiceError) and answer.code in (
            "out_of_memory",
            "deadline_exceeded",
        ):
            return None
    doing = "a request that the source model survives" if crash.run else "loading the planned model"
    return Fallback.because(
        "execution",
        f"workers crashed {_CRASHES} times, last ({crash.ending}) on {doing}, so the source model"
        " serves in place of all kernels; replan the version to try them again",
    )
