"""The service's end of a worker."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from typing import Any, NoReturn, Self, TypeAlias

import msgspec

from fuseline_planner.contract.graph_events import GraphEvent
from fuseline_service.errors import ServiceError
from fuseline_service.processes.child import Child, ChildLost, spawn
from fuseline_service.processes.frames import Failed, Frame
from fuseline_service.serving.memory import CardFull
from fuseline_service.serving.streams import Streams
from fuseline_service.tensors.raw_codec import Array, pack, unpack
from fuseline_service.worker.abandoned import AbandonedRuns
from fuseline_service.worker.limits import out_of_memory
from fuseline_service.worker.messages import (
    Exit,
    InvalidRows,
    Load,
    Loaded,
    NoDeviceRoom,
    Rest,
    Run,
    RunResult,
)
from fuseline_service.worker.step_messages import Stepped

_LOAD_SECONDS = 600
# What large runs left is given back after this long without one. Sooner, and steady traffic would
# pay to map the same memory again and again.
_REST_SECONDS = 2
_LOAD_ANSWER = Loaded | NoDeviceRoom | Failed
_ANSWER = RunResult | InvalidRows | Failed
_NEWS = _ANSWER | Stepped
_TOO_LARGE = f"exit status {Exit.TOO_LARGE}"
# How a fault in native code ends a process. SIGKILL comes from an operator or the OOM killer.
_CRASHES = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", f"exit status {Exit.DEVICE_LOST}")

Inputs: TypeAlias = Mapping[str, Array]


class WorkerLost(ServiceError):
    """A worker died or hung. The run that was in progress fails with this error."""

    @classmethod
    def because(cls, how: str) -> Self:
        return cls("worker_lost", f"the model's worker {how}; it will be started again")


class BadRows(ServiceError):
    def __init__(self, invalid: InvalidRows) -> None:
        super().__init__("invalid_input", invalid.message)
        self.rows = invalid.rows


@dataclass(frozen=True)
class Crash:
    ending: str
    loading: bool = False
    run: tuple[Inputs, list[str]] | None = None  # the one in progress, if the worker kept its runs


class RunOutputs(msgspec.Struct, frozen=True):
    tensors: dict[str, Array]
    collections: dict[str, bytes]  # sequences and maps, as JSON
    compute_seconds: float
    fallback: str | None


class Worker:
    """It answers its runs in the order in which they were sent."""

    def __init__(
        self, child: Child, abandoned: AbandonedRuns, load: Load, on_crash: Callable[[Crash], None]
    ) -> None:
        self._child = child
        self._abandoned = abandoned
        self._load = load
        self._on_crash = on_crash
        self._ticket = 0
        self._unanswered: deque[tuple[Inputs, list[str]]] = deque()
        self.pid = child.pid
        self.lost = child.lost
        self.our_kernels = load.our_kernels
        self.keeps_runs = False  # until they are answered, so that a crash can be tried again
        self.warm_up = ""
        self.streams: Streams | None = None  # only if it generates
        self.on_graph_event: Callable[[GraphEvent], None] = lambda event: None
        self._idle_after, self._rest_at = 0, math.inf  # a ticket, and a time

    async def load(self) -> None:
        try:
            self._child.send(self._load)
            async with asyncio.timeout(_LOAD_SECONDS):
                answer = (await self._child.receive(_LOAD_ANSWER)).message
        except ChildLost:
            if (ending := await self._child.ending()) == _TOO_LARGE:
                raise out_of_memory(self._load.max_bytes, loading=True) from None
            if ending in _CRASHES:
                self._on_crash(Crash(ending, loading=True))
            message = f"the model's worker ended while it was loading ({ending})"
            raise ServiceError("worker_lost", message) from None
        except TimeoutError:
            message = f"the model did not load in {_LOAD_SECONDS} s"
            raise ServiceError("worker_lost", message) from None
        if isinstance(answer, Failed):
            raise answer.error()
        if isinstance(answer, NoDeviceRoom):
            raise CardFull(self._load.device, answer.missing)
        self.warm_up = answer.warm_up
        if answer.generation:
            self.streams = Streams(answer.generation, self._child.send)

    def send(self, inputs: Inputs, outputs: list[str], deadline: float, *, fall_back: bool) -> int:
        """Returns the run's ticket."""
        headers, buffers = pack(inputs)
        if self.keeps_runs:
            self._unanswered.append((dict(inputs), outputs))
        self._child.send(Run(self._ticket + 1, headers, outputs, deadline, fall_back), buffers)
        self._ticket += 1
        return self._ticket

    def idle(self, now: float) -> None:
        """Call it now and then while the worker has no run."""
        if self._idle_after != self._ticket:
            self._idle_after, self._rest_at = self._ticket, now + _REST_SECONDS
        elif now >= self._rest_at and not self.lost.done():
            self._rest_at = math.inf
            self._child.send(Rest())

    def abandon(self, ticket: int) -> None:
        """The run is skipped or stopped. It is still answered."""
        self._abandoned.add(ticket)

    async def receive(self) -> RunOutputs | ServiceError:
        try:
            return self._read(await self._child.receive(_ANSWER))
        except ChildLost:
            raise self._loss(await self._child.ending()) from None

    async def listen(self, take: Callable[[RunOutputs | ServiceError], None]) -> NoReturn:
        """Hand each answer to `take`, until the worker is lost."""

        def route(frame: Frame[Any]) -> None:
            if self.streams is not None and isinstance(frame.message, Stepped):
                self.streams.take(frame.message)
            else:
                take(self._read(frame))

        try:
            await self._child.forward(_NEWS, route)
        except ChildLost:
            raise self._loss(await self._child.ending()) from None

    def _read(self, frame: Frame[RunResult | InvalidRows | Failed]) -> RunOutputs | ServiceError:
        answer, buffers = frame
        if self._unanswered:
            self._unanswered.popleft()
        if not isinstance(answer, RunResult):
            return answer.error() if isinstance(answer, Failed) else BadRows(answer)
        for event in answer.graph_events:
            self.on_graph_event(event)
        tensors = unpack(answer.tensors, buffers)
        return RunOutputs(tensors, answer.collections, answer.seconds, answer.fallback)

    def _loss(self, ending: str) -> WorkerLost:
        if ending == _TOO_LARGE:
            error = out_of_memory(self._load.max_bytes)
            return WorkerLost(error.code, str(error))
        if ending in _CRASHES:
            self._on_crash(Crash(ending, run=next(iter(self._unanswered), None)))
            return WorkerLost.because(f"crashed ({ending})")
        if ending == "SIGKILL":
            return WorkerLost.because("was killed (SIGKILL), by hand or for lack of memory")
        return WorkerLost.because(f"ended ({ending})")


@asynccontextmanager
async def start_worker(
    load: Load, on_crash: Callable[[Crash], None] = lambda crash: None
) -> AsyncIterator[Worker]:
    with closing(AbandonedRuns(load.abandoned)) as abandoned:
        abandoned.reserve()
        async with spawn("fuseline_service.serving.worker_process") as child:
            worker = Worker(child, abandoned, load, on_crash)
            await worker.load()
            yield worker
