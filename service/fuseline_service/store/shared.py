"""One replica's access to the store that all share. Store calls never block the event loop."""

import asyncio
import logging
import re
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from fuseline_service.errors import ServiceError, is_full
from fuseline_service.store.catalog import Catalog
from fuseline_service.store.deposits import Deposits
from fuseline_service.store.folder import Folder
from fuseline_service.store.format import check_not_foreign, ensure_format, has_format
from fuseline_service.store.location import Location
from fuseline_service.store.objects import StoreUnavailable
from fuseline_service.store.store import Store
from fuseline_service.store.transfers import Transfers

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_CHECK_SECONDS = 5


class SharedStore:
    def __init__(self, location: Location, mirror: Store) -> None:
        """Raises if the store is misconfigured. If it is only down, a later `check` opens it."""
        self._name = location.name
        self._mirror = mirror.objects
        replica = _identity(self._mirror)
        try:
            self._objects = location.open(replica)  # which reads settings, and sends nothing
        except StoreUnavailable as fault:
            raise self._unusable(fault) from None
        self.catalog = Catalog(self._objects)
        self.deposits = Deposits(self._objects, self.catalog, replica)
        self.transfers = Transfers(self._objects, self.catalog, mirror)
        self.unswept: set[str] = set()  # names of models that may have garbage
        self.outage: StoreUnavailable | None = None
        self.mirrored = self._mirror.get("mirrored") is not None  # its records have been copied
        self._opened = False
        # Threads of its own, so that a store that hangs takes none from the models that serve.
        self._checks, self._work = ThreadPoolExecutor(4), ThreadPoolExecutor(64)
        try:
            with _reaching():
                self._check()
        except StoreUnavailable as outage:
            if outage.lasting and not self.mirrored:
                raise self._unusable(outage) from None
            self._note(outage)

    def mark_mirrored(self) -> None:
        if not self.mirrored:
            self._mirror.put("mirrored", b"")
            self.mirrored = True

    async def check(self) -> None:
        """Raises, within seconds, unless the store answers and is still the one that we know."""
        try:
            with _reaching():
                async with asyncio.timeout(_CHECK_SECONDS):
                    await asyncio.wrap_future(self._checks.submit(self._check))
        except ServiceError as error:
            outage = error if isinstance(error, StoreUnavailable) else StoreUnavailable(str(error))
            self._note(outage)
            raise outage from None
        self._note(None)

    async def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a method of `catalog`, `deposits` or `transfers`."""
        # Each time, or a folder that is no longer mounted would pass for an empty store.
        await self.check()
        try:
            with _reaching():
                return await asyncio.wrap_future(self._work.submit(work, *args, **kwargs))
        except StoreUnavailable as outage:
            self._note(outage)
            raise

    async def sweep(self, name: str) -> None:
        """Delete a model's garbage. While the store is down, the model stays `unswept`."""
        self.unswept.discard(name)
        try:
            await self.run(self.deposits.sweep, name)
            await self.run(self.deposits.sweep_imported)
        except StoreUnavailable:
            self.unswept.add(name)
        except ServiceError as fault:
            log.warning("unused files are kept, because %s", fault)

    def _check(self) -> None:
        if not has_format(self._objects) and (self.mirrored or self._opened):
            raise StoreUnavailable(
                "its format.json is gone; mount or restore the store, or, if it was emptied on"
                " purpose, start again with an empty --data-dir"
            )
        if not self._opened:
            self._open()
        if isinstance(self._objects, Folder):
            self._objects.keep_reserve()

    def _open(self) -> None:
        check_not_foreign(self._objects)
        if not self._objects.honours_conditions():
            reason = "it ignores conditional writes or locks, so replicas would lose uploads"
            raise StoreUnavailable(reason, lasting=True)
        ensure_format(self._objects)
        if isinstance(self._objects, Folder):
            self._objects.discard_partial_writes()
        self._opened = True

    def _unusable(self, fault: StoreUnavailable) -> ServiceError:
        message = f"--store {self._name} can't be used: {fault.reason}"
        return ServiceError("invalid_setting", message)

    def _note(self, outage: StoreUnavailable | None) -> None:
        if outage and not self.outage:
            log.error("the store %s is unavailable: %s", self._name, outage.reason)
        elif self.outage and not outage:
            log.info("the store %s answers again", self._name)
        self.outage = outage


def _identity(mirror: Folder) -> str:
    """A lasting id, by which a replica recognises its own unfinished writes after a crash."""
    if not re.fullmatch(rb"[0-9a-f]{12}", name := mirror.get("replica") or b""):
        mirror.put("replica", name := uuid.uuid4().hex[:12].encode())
    return name.decode()


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise StoreUnavailable("it does not answer") from None
    except OSError as error:
        if is_full(error):
            raise ServiceError.of(error) from error
        mistaken = isinstance(error, PermissionError | NotADirectoryError | FileExistsError)
        raise StoreUnavailable(str(error), lasting=mistaken) from error
