"""A model version's worker pool: it starts, replaces, drains and stops the workers."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress

from fuseline_service.errors import ServiceError
from fuseline_service.serving.batching import BatchRules
from fuseline_service.serving.capacity import Capacity
from fuseline_service.serving.dispatcher import Dispatcher, QueueEntry, WorkerSlot
from fuseline_service.serving.memory import NoRoom
from fuseline_service.serving.streams import Streams
from fuseline_service.serving.worker import RunOutputs, Worker, WorkerLost
from fuseline_service.worker.step_messages import CacheUse

log = logging.getLogger(__name__)

_IDLE_SECONDS = 300  # how long a version that was loaded on demand stays after its last use
_SPARED_SECONDS = 2  # after a load, in which the version may yet be made the default
_BUSY_SECONDS = 2  # after its last use, so that a gap in steady traffic does not count as idle
_STEADY_SECONDS = 10  # a worker that lasts this long is not in a crash loop
_MAX_BACKOFF_SECONDS = 30
_SOON_SECONDS = 1  # requests wait for a worker that was lost while loading, under this back-off
# A worker stops at a deadline by itself, between two nodes. This is how long it gets to do so.
_GRACE_SECONDS = 30
_LONGEST_STEP_SECONDS = 600  # a large model on few cores takes minutes over a chunk of a prompt
_AFFINITY_TOKENS, _AFFINITY_STREAMS = 64, 2
# A worker is looked at this often, so that no request pays for a timer or for waking a task.
_WATCH_SECONDS, _DRAIN_WATCH_SECONDS = 1, 0.02


class WorkerPool:
    """Keeps copies of a worker, numbered from 0, behind one queue for as long as it is wanted."""

    def __init__(
        self,
        name: str,
        start_worker: Callable[[int], AbstractAsyncContextManager[Worker]],
        on_restart: Callable[[], None],
        on_run: Callable[[int, float], None],
        capacity: Capacity,
        max_response_bytes: int,
    ) -> None:
        self.name = name
        self._capacity = capacity
        self._start_worker = start_worker
        self._on_restart = on_restart
        self._dispatcher = Dispatcher(on_run, max_response_bytes)
        self._copies = 1
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._up: set[int] = set()
        self._backoff: dict[int, float] = {}  # how long each copy is to wait after its next loss
        self._awaiting_load: list[asyncio.Future[None]] = []
        self._resident = False
        self._evicted = False  # unloaded to free memory, until it is next asked for
        self._first_load = True
        self._wanted_until = self._spared_until = self._used_at = 0.0
        self._our_kernels = True
        self._changed = asyncio.Event()
        self._closed: ServiceError | None = None
        self.failure: ServiceError | None = None  # why the last attempt to load failed

    @property
    def depth(self) -> int:
        return self._dispatcher.depth

    @property
    def loaded(self) -> bool:
        """A default version that was evicted counts, since its next request loads it."""
        return bool(self._up) or (self._resident and self._evicted)

    @property
    def caches(self) -> list[CacheUse]:
        """The key-value caches of its workers."""
        found = (slot.worker.streams for slot in self._dispatcher.slots)
        return [streams.cache for streams in found if streams is not None]

    @property
    def copies(self) -> int:
        return self._copies

    @property
    def resident(self) -> bool:
        return self._resident

    @property
    def preloading(self) -> bool:
        return self._resident and self._first_load and not self.depth

    @property
    def idle_since(self) -> float | None:
        working = any(slot.busy for slot in self._dispatcher.slots)
        if working or self.depth or self._awaiting_load:
            return None
        if not self._up:
            # While its workers end, no other version need be unloaded for the same memory.
            return None if self.needs(0) else -math.inf
        return self._used_at if time.monotonic() > self._used_at + _BUSY_SECONDS else None

    @property
    def idle_until(self) -> float | None:
        busy = self.needs(0) or any(slot.busy for slot in self._dispatcher.slots)
        return None if busy else self._wanted_until

    def needs(self, copy: int) -> bool:
        """Whether this worker should be running."""
        stays = self._resident and not self._evicted
        return copy < self._copies and bool(stays or self.depth or self._awaiting_load)

    def unload_early(self) -> None:
        """Unload a version that was loaded on demand, without waiting for its idle time."""
        self._wanted_until = min(self._wanted_until, self._spared_until)
        self._reconcile()

    def evict(self) -> None:
        """Unload an idle version, even a default one, to free its memory. It stays ready."""
        if self._up and not self._evicted:
            log.warning("an idle version of model %r is unloaded to free memory", self.name)
        self._evicted, self._wanted_until = True, 0.0
        self._reconcile()

    def retire_kernels(self) -> None:
        """Workers that run our kernels end their runs, and are started again."""
        self._our_kernels = False
        self._reconcile()

    async def load(self) -> None:
        """Return once every copy is up and warm, or raise what stops one."""
        self._want()
        self._awaiting_load.append(loaded := asyncio.Future[None]())
        self._reconcile()
        await loaded

    async def run(self, entry: QueueEntry, max_queue: int) -> RunOutputs:
        self._enter(max_queue)
        return await self._dispatcher.run(entry)

    async def streams_for(self, prompt: Sequence[int], max_queue: int) -> Streams:
        """Choose a worker to generate. Start the streams before awaiting anything else."""
        self._enter(max_queue)
        while not (workers := [slot.worker for slot in self._dispatcher.slots if slot.takes_more]):
            await asyncio.sleep(_DRAIN_WATCH_SECONDS)  # one that was just lost still counts as up
            await self.load()
            self._enter(max_queue)
        # Prompts that start alike go to one worker, which has their pages, unless it is far busier.
        start = tuple(prompt[:_AFFINITY_TOKENS])
        chosen = min(
            workers, key=lambda w: (len(w.streams or ()) // _AFFINITY_STREAMS, hash((start, w.pid)))
        )
        if chosen.streams is None:
            raise ServiceError(
                "not_ready",
                f"model {self.name!r} can't generate, because its kernels were turned off after"
                " repeated crashes; replan it",
            )
        return chosen.streams

    def _enter(self, max_queue: int) -> None:
        if self._dispatcher.depth >= max_queue:
            raise ServiceError(
                "queue_full",
                f"{max_queue} requests are waiting for model {self.name!r};"
                " try again shortly, or raise its max_queue",
            )
        self._want()
        if len(self._up) < self._copies:
            self._reconcile()

    def set_rules(self, rules: BatchRules, max_wait_seconds: float = 0) -> None:
        self._dispatcher.rules, self._dispatcher.max_wait_seconds = rules, max_wait_seconds

    def set_copies(self, copies: int) -> None:
        """If the number is lowered, the extra workers finish their batch and exit."""
        if copies != self._copies:
            self._copies = copies
            self._reconcile()

    def set_resident(self, resident: bool) -> None:
        """Resident workers stay while idle. When they stop being so they drain, then exit."""
        if resident != self._resident:
            self._resident, self._evicted, self._wanted_until = resident, False, 0.0
            self._reconcile()

    async def close(self, reason: ServiceError, *, drain: bool = True) -> None:
        """With `drain`, loaded workers answer what is queued. The rest fails with `reason`."""
        self._resident, self._wanted_until, self._closed = False, 0.0, reason
        self._end_loads(reason)
        self._reconcile()
        for copy, task in self._tasks.items():
            if not (drain and copy in self._up):
                task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks.values())
        self._dispatcher.fail_queued(reason)

    def _want(self) -> None:
        if self._closed:
            raise self._closed
        self._used_at = time.monotonic()
        self._wanted_until = self._used_at + _IDLE_SECONDS
        if self._up:
            self._evicted = False

    def _reconcile(self) -> None:
        """Wake each worker's task to check whether it is still needed, and start missing ones."""
        self._changed.set()
        self._changed.clear()
        if self._up.issuperset(range(self._copies)):
            self._end_loads(None)
        if self._closed:
            return
        # The first copy may have to build the model, so the others wait to see that it loads.
        for copy in range(self._copies if self._up else 1):
            if copy not in self._up and (copy not in self._tasks or self._tasks[copy].done()):
                self._tasks[copy] = asyncio.create_task(self._run_copy(copy))

    async def _run_copy(self, copy: int) -> None:
        try:
            await self._restart_while_needed(copy)
        finally:
            self._capacity.release(self, copy)

    async def _restart_while_needed(self, copy: int) -> None:
        while self.needs(copy):
            started = math.inf  # however long a load takes to fail, it was not steady
            copies = self._copies
            try:
                replacing = self._resident or bool(self._awaiting_load)
                returning = self._resident and self._evicted
                await self._capacity.admit(self, copy, replacing=replacing, returning=returning)
                async with self._start_worker(copy) as worker:
                    self.failure, started = None, time.monotonic()
                    await self._serve(copy, worker)
                continue
            except WorkerLost as loss:
                log.warning("model %r: %s", self.name, loss)
                self._on_restart()
                if loss.code == "out_of_memory":
                    continue  # one request caused it, so restart without a back-off
            except Exception as error:
                if copy and copies != self._copies:
                    continue  # it must not fail a later change of `workers`, which may well fit
                if isinstance(error, NoRoom) and not (self._up and self.needs(copy)):
                    if copy == 0 and not self._up:
                        self._stay_unloaded(error)
                    return
                if self._load_failed(copy, error) != "worker_lost" and not self._up:
                    return  # it would only fail again; the next request for it tries anew
            if time.monotonic() - started > _STEADY_SECONDS:
                self._backoff.pop(copy, None)
            backoff = self._backoff.get(copy, 0)
            self._backoff[copy] = min(max(2 * backoff, 0.25), _MAX_BACKOFF_SECONDS)
            await asyncio.sleep(backoff)

    def _stay_unloaded(self, error: NoRoom) -> None:
        """This does not mark the version as failed; its next request tries to load it again."""
        if self.preloading:
            log.warning("there is no memory to preload model %r; a request will load it", self.name)
        else:
            log.warning("%s", error)
        self._evicted = True
        self._end_loads(None if self.preloading else error)
        self._dispatcher.fail_queued(error)

    def _load_failed(self, copy: int, error: Exception) -> str:
        """Fail the loads and requests that no worker will serve. Returns the error's code."""
        failure = ServiceError.of(error)
        bug = error if failure.status == 500 else None
        log.warning("model %r can't serve: %r", self.name, str(failure), exc_info=bug)
        self._end_loads(failure)
        back_soon = failure.code == "worker_lost" and self._backoff.get(copy, 0) < _SOON_SECONDS
        if not (self._up or back_soon):
            self._dispatcher.fail_queued(failure)
            # A version that was loaded on demand and only found no room has not failed.
            if self._resident or failure.code != "too_many_models":
                self.failure = failure
        return failure.code

    async def _serve(self, copy: int, worker: Worker) -> None:
        with self._dispatcher.slot(worker) as slot:
            listener = asyncio.create_task(self._dispatcher.listen(slot))
            listener.add_done_callback(lambda _: self._reconcile())
            self._up.add(copy)
            if copy == 0:
                self._evicted, self._used_at = False, time.monotonic()
            try:
                self._reconcile()
                await self._watch(copy, slot, listener)
            finally:
                self._up.remove(copy)
                listener.cancel()

    async def _watch(self, copy: int, slot: WorkerSlot, listener: asyncio.Task[None]) -> None:
        """Return when the worker has nothing more to do, or raise how it was lost."""
        while not listener.done():
            retired = slot.worker.our_kernels and not self._our_kernels
            slot.open, now = copy < self._copies and not retired, time.monotonic()
            self._dispatcher.feed()
            if slot.busy:
                self._used_at = now
            else:
                slot.worker.idle(now)
            spared = now < self._spared_until or not self._capacity.crowded
            staying = slot.open and (self.needs(copy) or (spared and now < self._wanted_until))
            if not (staying or slot.busy):
                return
            streams = slot.worker.streams
            stalled = streams and not slot.runs and now > streams.heard_at + _LONGEST_STEP_SECONDS
            if stalled or (slot.runs and now > slot.due + _GRACE_SECONDS):
                raise WorkerLost.because("hung")
            with suppress(TimeoutError):
                async with asyncio.timeout(_WATCH_SECONDS if staying else _DRAIN_WATCH_SECONDS):
                    await self._changed.wait()
        listener.result()

    def _end_loads(self, error: ServiceError | None) -> None:
        self._first_load = False
        while self._awaiting_load:
            if (waiter := self._awaiting_load.pop()).done():
                continue
            if error:
                waiter.set_exception(error)
            else:
                self._spared_until = time.monotonic() + _SPARED_SECONDS
                waiter.set_result(None)
