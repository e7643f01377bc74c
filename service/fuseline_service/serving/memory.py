"""Admits workers by memory, the host's and each card's, and unloads idle versions to make room."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, Self, TypeVar

import psutil

from fuseline_service.errors import ServiceError
from fuseline_service.worker.limits import weight_bytes

_PATIENCE_SECONDS = 10  # for a busy version to become idle
_POLL_SECONDS = 0.05
_WATCH_SECONDS = 1
# A worker for a model with no weights holds about this much, and maps as much again in libraries.
_BASE_BYTES = 40 << 20
_VARIABLE = "FUSELINE_MAX_TOTAL_WORKER_BYTES"
# On a card a worker also holds a context and what its runs left. This is a generous guess, so that
# too few versions are unloaded rather than too many: the next attempt to load corrects it.
_BESIDE_WEIGHTS_BYTES = 1 << 30

T = TypeVar("T")


class NoRoom(ServiceError):
    """Other versions hold the memory for now. The model itself is not at fault."""


class CardFull(NoRoom):
    """A worker found too little free memory on its card."""

    def __init__(self, device: int, missing: int) -> None:
        super().__init__(
            "not_ready",
            f"cuda:{device} has too little free memory to load the model, and no idle version"
            " holds enough of it; try again when one is idle, or unload a model",
        )
        self.missing = missing


class Evictable(Protocol):
    """A model version."""

    name: str  # of its model

    @property
    def resident(self) -> bool:
        """It stays loaded while idle, as a default version does."""

    @property
    def preloading(self) -> bool:
        """It is being loaded ahead of any request, as at start-up."""

    @property
    def idle_since(self) -> float | None:
        """None if it is busy, and minus infinity if its workers are already ending."""

    @property
    def copies(self) -> int:
        """How many workers it is to have."""

    def needs(self, copy: int) -> bool:
        """Whether this worker should be running."""

    def evict(self) -> None: ...


class Footprint(NamedTuple):
    """One worker's resident memory, in bytes."""

    private: int
    mapped: int  # from files, whose pages the workers of one version share

    @classmethod
    def estimate(cls, built: Path) -> Self:
        return cls(_BASE_BYTES + weight_bytes(built), _BASE_BYTES)


@dataclass(eq=False)
class Reservation:
    """It counts what a worker is expected to need until it has loaded, and then what it holds."""

    version: Evictable
    expected: Footprint
    process: psutil.Process | None = None
    loaded: bool = False

    def footprint(self) -> Footprint:
        try:
            if self.process:
                memory = self.process.memory_info()
                mapped = getattr(memory, "shared", 0)  # only Linux tells
                # A worker that has just died holds nothing, but its successor will.
                return Footprint(memory.rss - mapped, mapped) if memory.rss else self.expected
        except (psutil.Error, OSError):  # it has ended, or we are out of file descriptors
            pass
        return self.expected


class _SharedMemory:
    """One memory, and the workers that hold parts of it."""

    def __init__(self) -> None:
        self._reservations: list[Reservation] = []

    @contextmanager
    def _holding(self, reservation: Reservation) -> Iterator[None]:
        self._reservations.append(reservation)
        try:
            yield
        finally:
            self._reservations.remove(reservation)

    async def _make_room(
        self,
        new: Reservation,
        copy: int,
        limit: int,
        refusal: Callable[[Evictable, dict[Evictable, int]], NoRoom],
    ) -> None:
        version, deadline = new.version, time.monotonic() + _PATIENCE_SECONDS
        while True:
            held = _held([*self._reservations, new])
            if (excess := sum(held.values()) - limit) <= 0:
                return
            if copy and not version.needs(copy):  # or two idle versions could evict each other
                raise refusal(version, held)
            others = [each for each in held if each is not version]
            # Preloading one model at the cost of another gains nothing, unlike replacing a version.
            if version.preloading and all(each.name != version.name for each in others):
                raise refusal(version, held)
            idle = _in_eviction_order(others)
            if sum(held[each] for each in idle) >= excess:
                _evict(idle, held, excess)
            elif any(not each.loaded for each in self._reservations):
                deadline = time.monotonic() + _PATIENCE_SECONDS  # it may be idle once it has loaded
            elif time.monotonic() > deadline:
                raise refusal(version, held)
            await asyncio.sleep(_POLL_SECONDS)


class CardMemory(_SharedMemory):
    """Other processes use a card too, so only a worker that starts on it can tell what is free."""

    def __init__(self) -> None:
        super().__init__()
        self._loading = asyncio.Lock()  # or two workers could count on the same free memory

    @asynccontextmanager
    async def admit(
        self,
        version: Evictable,
        copy: int,
        weights: int,
        start: Callable[[], AbstractAsyncContextManager[T]],
    ) -> AsyncIterator[T]:
        """Start a worker. Each time it finds the card full, unload idle versions and try again."""
        new = Reservation(version, Footprint(weights + _BESIDE_WEIGHTS_BYTES, 0))
        while True:
            async with AsyncExitStack() as stack:
                stack.enter_context(self._holding(new))
                try:
                    async with self._loading:
                        worker = await stack.enter_async_context(start())
                except CardFull as error:
                    full = error
                else:
                    new.loaded = True
                    yield worker
                    return
            await self._free(full, new, copy)

    async def _free(self, full: CardFull, new: Reservation, copy: int) -> None:
        held = _held([*self._reservations, new])
        if len(held) == 1:  # no other version is on the card
            raise full
        await self._make_room(new, copy, sum(held.values()) - full.missing, lambda *_: full)


class WorkerMemory(_SharedMemory):
    """The host's memory, within a limit for all workers together."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit
        self._watch: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def reserve(
        self, version: Evictable, copy: int, expected: Footprint
    ) -> AsyncIterator[Reservation]:
        """Room for one worker, for which idle versions are unloaded if need be."""
        if copy >= version.copies:  # `workers` was lowered while its files were laid out
            raise self._no_room(version, {})
        # Nothing is unloaded for workers that can't all fit. The first can serve without the rest.
        self._check_fits_alone(version, expected, version.copies if copy else 1)
        reservation = Reservation(version, expected)
        await self._make_room(reservation, copy, self._limit, self._no_room)
        with self._holding(reservation):
            if not self._watch:
                self._watch_growth()
            yield reservation

    def measure(self, reservation: Reservation, pid: int) -> Footprint:
        """Count a worker that has loaded by what it really holds."""
        try:
            reservation.process, reservation.loaded = psutil.Process(pid), True
        except psutil.Error:  # its pool is about to learn that it is lost
            return reservation.expected
        self._check_fits_alone(reservation.version, footprint := reservation.footprint(), 1)
        return footprint

    def _watch_growth(self) -> None:
        """Workers grow as they run, and may hold more than was expected."""
        self._watch = None
        if held := _held(self._reservations):
            self._watch = asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._watch_growth)
            idle = _in_eviction_order(held)[: len(held) - 1]  # the last one is in nobody's way
            _evict(idle, held, sum(held.values()) - self._limit)

    def _check_fits_alone(self, version: Evictable, each: Footprint, count: int) -> None:
        if (size := count * each.private + each.mapped) > self._limit:
            workers = f"{count} workers" if count > 1 else "one worker"
            remedy = "lower its `workers`" if count > 1 else "use a smaller model"
            raise ServiceError(
                "out_of_memory",
                f"model {version.name!r} needs about {_mib(size)} of memory for {workers}, and all"
                f" workers together may use {_mib(self._limit)}; {remedy}, or raise {_VARIABLE}",
            )

    def _no_room(self, version: Evictable, held: dict[Evictable, int]) -> NoRoom:
        others = sorted(held.keys() - {version}, key=held.__getitem__, reverse=True)
        names = ", ".join([*dict.fromkeys(repr(each.name) for each in others)][:3])
        users = f"versions that are in use (chiefly of {names})" if others else "other versions"
        return NoRoom(
            "not_ready",
            f"there is no memory to load model {version.name!r}: it needs about"
            f" {_mib(held[version])}, and {users} hold"
            f" {_mib(sum(held[each] for each in others))} of the {_mib(self._limit)} that workers"
            f" may use; try again when one is idle, unload a model, or raise {_VARIABLE}",
        )


def _held(reservations: Iterable[Reservation]) -> dict[Evictable, int]:
    """The bytes of each version."""
    workers: dict[Evictable, list[Footprint]] = {}
    for reservation in reservations:
        workers.setdefault(reservation.version, []).append(reservation.footprint())
    return {
        version: sum(each.private for each in footprints) + max(each.mapped for each in footprints)
        for version, footprints in workers.items()
    }


def _in_eviction_order(versions: Iterable[Evictable]) -> list[Evictable]:
    """The idle ones: first those that were only loaded on demand, and the longest idle first."""
    idle = {each: since for each in versions if (since := each.idle_since) is not None}
    return sorted(idle, key=lambda each: (each.resident, idle[each]))


def _evict(idle: Iterable[Evictable], held: dict[Evictable, int], excess: int) -> None:
    for version in idle:
        if excess > 0:
            version.evict()
            excess -= held[version]


def _mib(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"
