"""A model version's one queue: it hands batches to the workers, and answers to the requests."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import msgspec

from fuseline_service import tracing
from fuseline_service.errors import ServiceError
from fuseline_service.overdue import TICK_SECONDS, overdue
from fuseline_service.serving.batch_tensors import (
    Misfit,
    cut,
    cut_lists,
    join,
    join_lists,
    place,
    size_of,
    suspects,
)
from fuseline_service.serving.batching import BatchRules, Part, Request, take_batch
from fuseline_service.serving.worker import BadRows, RunOutputs, Worker, WorkerLost
from fuseline_service.tensors.raw_codec import Array
from fuseline_service.worker.limits import response_too_large


class QueueEntry(msgspec.Struct, eq=False):
    inputs: dict[str, Array]
    outputs: list[str]
    deadline: float  # by time.monotonic
    queued: float = msgspec.field(default_factory=time.monotonic)
    started: float = 0
    result: asyncio.Future[RunOutputs] = msgspec.field(default_factory=asyncio.Future)
    timer: asyncio.TimerHandle | None = None
    # Of an entry that is split: the answer so far, and the rows that it has.
    gathered: RunOutputs | None = None
    gathered_lists: dict[int, dict[str, bytes]] = msgspec.field(default_factory=dict)
    gathered_rows: int = 0
    gathered_bytes: int = 0

    def start_timer(self) -> None:
        left = self.deadline - time.monotonic()
        self.timer = asyncio.get_running_loop().call_later(left, _fail, self, TimeoutError())


class _Run(msgspec.Struct, frozen=True):
    parts: list[Part[QueueEntry]]
    ticket: int
    deadline: float


@dataclass(eq=False)
class WorkerSlot:
    """One worker, with the run that it is on and perhaps the next."""

    worker: Worker
    open: bool = True  # it takes more runs
    runs: deque[_Run] = field(default_factory=deque)
    due: float = 0  # when the present run should have ended

    @property
    def takes_more(self) -> bool:
        return self.open and not self.worker.lost.done()

    @property
    def busy(self) -> bool:
        return bool(self.runs or self.worker.streams)


class Dispatcher:
    def __init__(self, on_run: Callable[[int, float], None], max_response_bytes: int) -> None:
        """`on_run` gets the rows and the seconds of each run that succeeds."""
        self.rules = BatchRules(budget=1)
        self.max_wait_seconds = 0.0  # until a request's run begins; 0 is no limit
        self.slots: list[WorkerSlot] = []
        self._queue: list[Part[QueueEntry]] = []
        self._on_run = on_run
        self._max_response_bytes = max_response_bytes

    @property
    def depth(self) -> int:
        """Requests that wait, here, as a worker's next run, or for their first token."""
        depth = len(self._queue)
        for slot in self.slots:
            if len(slot.runs) > 1:
                depth += len(slot.runs[1].parts)
            if slot.worker.streams:
                depth += slot.worker.streams.waiting
        return depth

    async def run(self, entry: QueueEntry) -> RunOutputs:
        """Raises `TimeoutError` at the entry's deadline."""
        request = Request(entry.inputs, self.rules)
        self._queue.append(Part(entry, request, 0, request.rows))
        self.feed()
        if entry.deadline - entry.queued > TICK_SECONDS:
            overdue.add(entry.start_timer)
        else:
            entry.start_timer()
        wait_timer = None
        if self.max_wait_seconds and not entry.started:
            seconds = self.max_wait_seconds
            wait_timer = asyncio.get_running_loop().call_later(seconds, _expire, entry, seconds)
        try:
            return await entry.result
        except BaseException:
            self._forget()
            raise
        finally:
            overdue.discard(entry.start_timer)
            if entry.timer:
                entry.timer.cancel()
            if wait_timer:
                wait_timer.cancel()
            if tracing.tracer:
                tracing.record_wait_and_run(entry.queued, entry.started)

    def feed(self) -> None:
        for slot in self.slots:
            while self._queue and not slot.runs and slot.takes_more:
                self._send(slot)

    def fail_queued(self, error: ServiceError) -> None:
        for part in self._queue:
            _fail(part.owner, error)
        self._queue.clear()

    @contextmanager
    def slot(self, worker: Worker) -> Iterator[WorkerSlot]:
        self.slots.append(slot := WorkerSlot(worker))
        ending = ServiceError("not_ready", "the model's worker was stopped; try again")
        try:
            yield slot
        except WorkerLost as loss:
            ending = loss
            if slot.runs:
                self._failed(slot.runs.popleft().parts, loss)
            raise
        finally:
            self.slots.remove(slot)
            if worker.streams:
                worker.streams.fail_all(ending)
            self._queue[:0] = [part for run in slot.runs for part in run.parts]
            self._forget()
            self.feed()

    async def listen(self, slot: WorkerSlot) -> None:
        """Take the worker's answers, until it is lost."""
        await slot.worker.listen(partial(self._take, slot))

    def _take(self, slot: WorkerSlot, answer: RunOutputs | ServiceError) -> None:
        if slot not in self.slots:  # it was given up, and its runs went back to the queue
            return
        parts = slot.runs.popleft().parts
        if slot.runs:
            self._begin(slot)
        if isinstance(answer, ServiceError):
            self._failed(parts, answer)
        elif not parts[0].whole:
            # What came while this piece ran goes before the next piece.
            self._queue.sort(key=lambda part: part.owner is parts[0].owner)
        # The worker gets its next run before anything is done for the last one.
        self.feed()
        self._send_ahead(slot)
        if isinstance(answer, RunOutputs):
            self._succeeded(parts, answer)

    def _send_ahead(self, slot: WorkerSlot) -> None:
        """With a backlog, the next run waits at the worker, which then never waits for us.

        Not with several workers, where another may be free sooner; and no piece of a split
        request, which would make a small one wait for two.
        """
        backlog = self._queue and len(slot.runs) == len(self.slots) == 1
        if backlog and slot.open and self._queue[0].fits(self.rules.budget):
            self._send(slot)

    def _send(self, slot: WorkerSlot) -> None:
        parts, names, deadline = [], [], 0.0
        for part in take_batch(self._queue, self.rules):
            if not part.owner.result.done():
                parts.append(part)
                names += part.owner.outputs
                deadline = max(deadline, part.owner.deadline)
        if not parts:
            return
        outputs = list(dict.fromkeys(names))
        try:
            # A batch never falls back, or one request would send all the others to the source too.
            ticket = slot.worker.send(join(parts), outputs, deadline, fall_back=len(parts) == 1)
        except Exception as error:
            self._failed(parts, error)
            return
        slot.runs.append(_Run(parts, ticket, deadline))
        if len(slot.runs) == 1:
            self._begin(slot)

    def _begin(self, slot: WorkerSlot) -> None:
        run, now = slot.runs[0], time.monotonic()
        slot.due = max(run.deadline, now)
        for part in run.parts:
            part.owner.started = part.owner.started or now
        if len(run.parts) == 1 and (part := run.parts[0]).whole:
            # It is never run again, so free its inputs now; they may be large.
            part.alone = True
            part.owner.inputs.clear()

    def _succeeded(self, parts: list[Part[QueueEntry]], answer: RunOutputs) -> None:
        if len(parts) == 1 and parts[0].whole:
            self._on_run(parts[0].request.rows or 1, answer.compute_seconds)
            if not (result := parts[0].owner.result).done():
                result.set_result(answer)
            return
        self._on_run(sum(part.stop - part.start for part in parts), answer.compute_seconds)
        try:
            shares = cut(parts, answer.tensors), cut_lists(parts, answer.collections)
            for part, tensors, lists in zip(parts, *shares, strict=True):
                if not part.owner.result.done():
                    wanted = part.owner.outputs
                    own = RunOutputs(
                        {name: tensors[name] for name in wanted if name in tensors},
                        {name: lists[name] for name in wanted if name in lists},
                        answer.compute_seconds,
                        answer.fallback,
                    )
                    _deliver(part, own, self._max_response_bytes)
        except (Misfit, MemoryError) as error:
            self._failed(parts, error)
            self.feed()

    def _failed(self, parts: list[Part[QueueEntry]], error: Exception) -> None:
        """Each part that may be to blame for a batch's failure gets a run of its own."""
        if len(parts) > 1:
            for part in suspects(parts, error.rows) if isinstance(error, BadRows) else parts:
                part.alone = True
            self._queue[:0] = [part for part in parts if not part.owner.result.done()]
            return
        (part,) = parts
        if not part.whole and isinstance(error, ServiceError) and error.code == "invalid_input":
            rows = f"rows {part.start} to {part.stop - 1} of {part.request.rows}"
            error = ServiceError(error.code, f"in {rows}, {error}")
        _fail(part.owner, error)

    def _forget(self) -> None:
        """Drop the work that nobody waits for any more."""
        self._queue[:] = [part for part in self._queue if not part.owner.result.done()]
        for slot in self.slots:
            for run in reversed(slot.runs):  # or the next could start as this one stops
                if all(part.owner.result.done() for part in run.parts):
                    slot.worker.abandon(run.ticket)


def _fail(entry: QueueEntry, error: Exception) -> None:
    if not entry.result.done():
        entry.result.set_exception(error)


def _expire(entry: QueueEntry, seconds: float) -> None:
    if not entry.started:
        message = (
            f"the request waited in the queue for {seconds * 1000:g} ms, the model's limit;"
            " try again, or raise default_timeout_microseconds in its config"
        )
        _fail(entry, ServiceError("deadline_exceeded", message))


def _deliver(part: Part[QueueEntry], run: RunOutputs, limit: int) -> None:
    """`run` holds the part's own rows."""
    entry, tensors = part.owner, run.tensors
    if part.whole:
        entry.result.set_result(run)
        return
    # The first piece tells the size of the whole, unless it holds strings.
    entry.gathered_bytes += sum(map(size_of, tensors.values()))
    entry.gathered_bytes += sum(map(len, run.collections.values()))
    row_bytes = sum(each[:1].nbytes for each in tensors.values() if not each.dtype.hasobject)
    if (size := max(entry.gathered_bytes, row_bytes * part.request.rows)) > limit:
        entry.result.set_exception(response_too_large(size, limit))
        return
    before = entry.gathered or RunOutputs({}, {}, 0, None)
    place(part, tensors, before.tensors)
    seconds = before.compute_seconds + run.compute_seconds
    entry.gathered = RunOutputs(before.tensors, {}, seconds, before.fallback or run.fallback)
    entry.gathered_lists[part.start] = run.collections
    entry.gathered_rows += part.stop - part.start
    if entry.gathered_rows == part.request.rows:
        lists = join_lists(entry.gathered_lists)
        entry.result.set_result(msgspec.structs.replace(entry.gathered, collections=lists))
