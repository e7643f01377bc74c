"""The one task that owns a model version's queue, and the life of its worker."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from typing import Any

from fuseline_service.errors import ServiceError
from fuseline_service.inference.raw_tensors import Array
from fuseline_service.inference.worker import Outputs, Worker, WorkerLost

log = logging.getLogger(__name__)

_IDLE_SECONDS = 300  # how long a version that was loaded on demand stays after its last use
_STEADY_SECONDS = 10  # a worker that lasts this long is not in a crash loop
_MAX_BACKOFF_SECONDS = 30


@dataclass(eq=False)
class Job:
    inputs: dict[str, Array]
    outputs: list[str]
    deadline: float  # by time.monotonic
    queued: float = field(default_factory=time.monotonic)
    started: float = 0
    result: asyncio.Future[Outputs] = field(default_factory=asyncio.Future)


class Scheduler:
    """Starts a worker when one is wanted, feeds it in order, and replaces it if it dies."""

    def __init__(
        self,
        name: str,
        start_worker: Callable[[], AbstractAsyncContextManager[Worker]],
        on_restart: Callable[[], None],
    ) -> None:
        self._name = name
        self._start_worker = start_worker
        self._on_restart = on_restart
        self._queue: deque[Job] = deque()
        self._awaiting_load: list[asyncio.Future[None]] = []
        self._resident = False
        self._wanted_until = 0.0
        self._wake = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._closed: ServiceError | None = None
        self.loaded = False
        self.failure: ServiceError | None = None  # why the last attempt to load failed

    @property
    def depth(self) -> int:
        return len(self._queue)

    async def load(self) -> None:
        """Return once a worker is up, or raise what stops it."""
        self._want()
        self._awaiting_load.append(loaded := asyncio.Future[None]())
        await loaded

    async def run(self, job: Job, max_queue: int) -> Outputs:
        if len(self._queue) >= max_queue:
            raise ServiceError(
                "queue_full",
                f"{max_queue} requests are waiting for model {self._name!r};"
                " try again shortly, or raise its max_queue",
            )
        self._want()
        self._queue.append(job)
        try:
            return await job.result
        except asyncio.CancelledError:
            with suppress(ValueError):
                self._queue.remove(job)
            raise

    def set_resident(self, resident: bool) -> None:
        """A resident worker stays while idle. One that stops being so drains, then exits."""
        if resident != self._resident:
            self._resident, self._wanted_until = resident, 0.0
            self._attend()

    async def close(self, reason: ServiceError, *, drain: bool = True) -> None:
        """With `drain`, a loaded worker answers what is queued. The rest fails with `reason`."""
        self._resident, self._wanted_until, self._closed = False, 0.0, reason
        if task := self._task:
            if drain and self.loaded:
                self._wake.set()
            else:
                task.cancel()
            await asyncio.wait([task])
        self._fail_waiting(reason)

    def _want(self) -> None:
        if self._closed:
            raise self._closed
        self._wanted_until = time.monotonic() + _IDLE_SECONDS
        self._attend()

    def _attend(self) -> None:
        self._wake.set()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._keep_a_worker())

    async def _keep_a_worker(self) -> None:
        backoff = 0.0
        while self._resident or self._queue or self._awaiting_load:
            started = time.monotonic()
            try:
                async with self._start_worker() as worker:
                    self.loaded, self.failure, started = True, None, time.monotonic()
                    try:
                        await self._feed(worker)
                    finally:
                        self.loaded = False
                continue
            except WorkerLost as loss:
                log.warning("model %r: %s", self._name, loss)
                self._on_restart()
            except Exception as error:
                self.failure = ServiceError.of(error)
                bug = error if self.failure.status == 500 else None
                log.warning("model %r can't serve: %r", self._name, str(self.failure), exc_info=bug)
                self._fail_waiting(self.failure)
                if self.failure.code != "worker_lost":
                    return  # it would only fail again; the next request for it tries anew
            if time.monotonic() - started > _STEADY_SECONDS:
                backoff = 0.0
            await asyncio.sleep(backoff)
            backoff = min(max(2 * backoff, 0.25), _MAX_BACKOFF_SECONDS)

    async def _feed(self, worker: Worker) -> None:
        worker.lost.add_done_callback(lambda _: self._wake.set())
        while not worker.lost.done():
            self._wake.clear()
            while self._awaiting_load:
                if not (waiter := self._awaiting_load.pop()).done():
                    waiter.set_result(None)
            if self._queue:
                await self._dispatch(worker, self._queue.popleft())
            elif self._resident:
                await self._wake.wait()
            elif (idle := self._wanted_until - time.monotonic()) > 0:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), idle)
            else:
                return
        raise await worker.epitaph()

    async def _dispatch(self, worker: Worker, job: Job) -> None:
        if job.result.done():
            return
        job.started = time.monotonic()
        try:
            outputs = await worker.run(job.inputs, job.outputs, job.deadline)
        except Exception as error:
            if not job.result.done():
                job.result.set_exception(error)
            if isinstance(error, WorkerLost):
                raise
        else:
            if not job.result.done():
                job.result.set_result(outputs)

    def _fail_waiting(self, error: ServiceError) -> None:
        waiters: list[asyncio.Future[Any]] = [job.result for job in self._queue]
        for waiter in waiters + self._awaiting_load:
            if not waiter.done():
                waiter.set_exception(error)
        self._awaiting_load.clear()
        self._queue.clear()
