"""Streams, events and graphs.

Work runs as late as CUDA allows: when somebody waits for it. So whoever reads a result or reuses
a buffer without waiting gets a wrong answer every time, and not only on a busy card.
"""

import threading
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.kernels.cuda.standin import CAPABILITIES
from tests.kernels.cuda.standin.errors import Code, Refusal, require
from tests.kernels.cuda.standin.memory import Memory

GLOBAL, THREAD_LOCAL, RELAXED = range(3)  # the modes of a capture


# Puts something in a stream's queue. It is told whether a graph does that.
Work = Callable[["Stream", bool], object]


def later(run):
    return lambda stream, replayed: stream.queue.put(run)


@dataclass(eq=False)
class Context:
    device: int
    memory: Memory = field(default_factory=Memory)
    fault: Refusal | None = None
    clock: float = 0  # in milliseconds; only kernels advance it

    def __post_init__(self):
        self.default_queue = Queue(self)
        self.queues = [self.default_queue]

    @property
    def capability(self):
        return CAPABILITIES[self.device]

    def advance(self, milliseconds):
        self.clock += milliseconds

    def finish(self):
        for queue in self.queues:
            queue.finish()


class Queue:
    def __init__(self, context):
        self._context, self._waiting, self._started = context, deque(), 0
        self.only_timed = False

    @property
    def end(self):
        return self._started + len(self._waiting)

    @property
    def idle(self):
        return not self._waiting

    def put(self, run):
        self._waiting.append(run)

    def finish(self, end=None):
        while self._waiting and (end is None or self._started < end):
            run = self._waiting.popleft()
            self._started += 1
            try:
                if not self._context.fault:
                    run()
            except Refusal as fault:
                self._context.fault = fault
            except Exception:
                self._context.fault = Refusal(Code.LAUNCH_FAILED, traceback.format_exc(limit=-4))


@dataclass(eq=False)
class Graph:
    context: Context
    nodes: list[Work] = field(default_factory=list)


class RunnableGraph(Graph):
    pass


@dataclass(eq=False)
class Capture:
    mode: int
    thread: int = field(default_factory=threading.get_native_id)
    nodes: list[Work] = field(default_factory=list)
    broken: bool = False

    @property
    def ours(self):
        return self.thread == threading.get_native_id()

    @property
    def forbids_unsafe_calls(self):
        """To the calling thread."""
        return self.mode == GLOBAL or (self.mode == THREAD_LOCAL and self.ours)

    def refuse(self, what):
        self.broken = True
        raise Refusal(Code.STREAM_CAPTURE_UNSUPPORTED, f"{what} during a capture")


@dataclass(eq=False)
class Stream:
    """Blocking streams share the default stream's queue, since that orders them."""

    context: Context
    queue: Queue
    handle: int = 0
    capture: Capture | None = None

    def submit(self, work, replayed=False):
        if self.capture:
            require(not self.capture.broken, Code.STREAM_CAPTURE_INVALIDATED, "a broken capture")
            self.capture.nodes.append(work)
        else:
            work(self, replayed)


@dataclass(eq=False)
class Event:
    context: Context
    timed: bool
    place: tuple[Queue, int] | None = None
    reached: float | None = None  # by the clock of its context
    capture: Capture | None = None

    def record(self, stream):
        self.capture, self.reached = stream.capture, None
        if stream.capture:
            return
        if stream.queue.idle:
            self._reach()
        else:
            stream.queue.put(self._reach)
        self.place = stream.queue, stream.queue.end

    def _reach(self):
        self.reached = self.context.clock

    def waiter(self):
        """Waits for the latest record of now, whatever is recorded later."""
        place = self.place
        return lambda: place and place[0].finish(place[1])
