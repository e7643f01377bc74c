"""Times work on a card by CUDA events, so that the host's cost of starting it does not count."""

import ctypes
import time
from collections.abc import Callable
from ctypes import byref, c_float, c_void_p
from functools import cache

from fuseline_kernels.cuda.device import Driver
from fuseline_kernels.support import Unavailable
from fuseline_planner.contract.errors import DeviceLost

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING, as ONNX Runtime's own streams are
_RESOLUTION_SECONDS = 0.5e-6  # of an event, by NVIDIA's manual
_MOST_REPEATS = 10
_HOLD_SECONDS, _LONGEST_HOLD_SECONDS = 1e-3, 20e-3


class TimedStream:
    """A stream to give to ONNX Runtime's sessions, with an event for each end of a timing."""

    def __init__(self, device: int) -> None:
        self._driver, self._device = Driver(), device
        self._stream, self._start, self._end = c_void_p(), c_void_p(), c_void_p()
        self._driver.make_current(device)
        self._driver.call("cuStreamCreate", byref(self._stream), _NON_BLOCKING)
        for event in (self._start, self._end):
            self._driver.call("cuEventCreate", byref(event), 0)
        # A host function takes one word, and so does usleep. No Python runs on the driver's thread.
        self._sleep = ctypes.CDLL(None).usleep

    @property
    def handle(self) -> int:
        return self._stream.value or 0

    def seconds(self, enqueue: Callable[[], object], repeats: int) -> float:
        """The card's time for one call of `enqueue`, which puts work on this stream and returns.

        A card that is faster than the host would wait between kernels, and events would count
        that. So the stream sleeps until all the work is queued. Work that itself waits for the
        card can't be queued ahead, and its time includes the host's.
        """
        repeats = min(repeats, _MOST_REPEATS)
        try:
            on_card, on_host = self._held(enqueue, repeats, _HOLD_SECONDS)
            if on_host > _HOLD_SECONDS:
                on_card, _ = self._held(enqueue, repeats, min(2 * on_host, _LONGEST_HOLD_SECONDS))
        except Unavailable as fault:
            raise DeviceLost(f"the card failed while a kernel was timed: {fault}") from fault
        return max(on_card, _RESOLUTION_SECONDS) / repeats

    def _held(
        self, enqueue: Callable[[], object], repeats: int, hold: float
    ) -> tuple[float, float]:
        """The seconds that the card took to do the work, and that the host took to queue it."""
        call, milliseconds = self._driver.call, c_float()
        self._driver.make_current(self._device)
        began = time.perf_counter()
        call("cuLaunchHostFunc", self._stream, self._sleep, c_void_p(round(hold * 1e6)))
        call("cuEventRecord", self._start, self._stream)
        try:
            for _ in range(repeats):
                enqueue()
        finally:  # nothing may still run when the caller lets go of its tensors
            call("cuEventRecord", self._end, self._stream)
            on_host = time.perf_counter() - began
            call("cuEventSynchronize", self._end)
        call("cuEventElapsedTime", byref(milliseconds), self._start, self._end)
        return milliseconds.value / 1e3, on_host


@cache
def timed_stream(device: int) -> TimedStream:
    """One for the life of the process, since it must outlast every session that was given it."""
    return TimedStream(device)
