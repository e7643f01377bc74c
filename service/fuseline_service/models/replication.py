"""A replica's background work: follow the shared store, and take over dead replicas' builds."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from fuseline_service.errors import ServiceError
from fuseline_service.models.deployment import Deployment
from fuseline_service.models.pending import PendingBuilds
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.serving.memory import NoRoom
from fuseline_service.store.objects import StoreUnavailable
from fuseline_service.store.records import Model
from fuseline_service.store.shared import SharedStore

log = logging.getLogger(__name__)

_POLL_SECONDS = 1
_HEARTBEAT_SECONDS = 3
_SILENT_SECONDS = 15  # by this replica's own clock; a wrong guess only costs a second build
_SWEEP_SECONDS = 3600
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 5, 3600


class Replication:
    def __init__(
        self, registry: ModelRegistry, shared: SharedStore, pending: PendingBuilds
    ) -> None:
        self._registry = registry
        self._shared = shared
        self._pending = pending
        self._tended: set[Deployment] = set()
        self._heard: dict[Deployment, tuple[int, float]] = {}  # a heartbeat, and since when
        self._next_sweep = 0.0

    def start(self) -> None:
        self._registry.in_background(_repeat(self._follow, _POLL_SECONDS))
        self._registry.in_background(_repeat(self._watch_builds, _HEARTBEAT_SECONDS))
        self._registry.in_background(_repeat(self._sweep, _POLL_SECONDS))

    async def _follow(self) -> None:
        await self._registry.refresh()
        defaults = self._registry.defaults()
        for deployment in defaults.keys() - self._tended:
            self._registry.in_background(self._warm(defaults[deployment], deployment))
        self._tended = set(defaults)

    async def _warm(self, name: str, deployment: Deployment) -> None:
        """A failure here may be this machine's alone, so it never reaches the record."""
        backoff = _FIRST_RETRY_SECONDS
        while deployment in self._registry.defaults():
            try:
                # With no memory for both versions, the old one must leave before this can load.
                with suppress(NoRoom):
                    await deployment.load()
                await self._registry.hand_over(name)
                return
            except ServiceError as error:
                if error.code == "store_unavailable":
                    await asyncio.sleep(_FIRST_RETRY_SECONDS)
                else:
                    await asyncio.sleep(backoff)
                    backoff = min(2 * backoff, _LAST_RETRY_SECONDS)

    async def _watch_builds(self) -> None:
        heard, self._heard = self._heard, {}
        if self._shared.outage:  # heartbeats can't be written or read meanwhile
            return
        for model, number, deployment in list(self._registry.deployments()):
            if (version := model.versions[number]).state != "building" or deployment.unsupported:
                continue
            beat = partial(_beat, number, version.heartbeat)
            if deployment in self._pending.running:
                await self._registry.commit(model.name, beat)
                continue
            last, since = heard.get(deployment, (None, 0.0))
            since = since if last == version.heartbeat else time.monotonic()
            self._heard[deployment] = version.heartbeat, since
            silent = time.monotonic() - since > _SILENT_SECONDS
            if silent and await self._registry.commit(model.name, beat):
                log.warning("taking over the build of model %r version %d", model.name, number)
                self._pending.start(model.name, number)

    async def _sweep(self) -> None:
        if self._shared.outage:
            return
        if time.monotonic() > self._next_sweep:
            records, _ = await self._shared.run(self._shared.catalog.read)
            self._shared.unswept.update(record.name for record in records)
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS
        for name in list(self._shared.unswept):
            if not self._shared.outage:
                await self._shared.sweep(name)


def _beat(number: int, expected: int, model: Model) -> bool:
    """Of the replicas that have heard the same heartbeat, one succeeds."""
    version = model.versions.get(number)
    if not version or (version.state, version.heartbeat) != ("building", expected):
        return False
    version.heartbeat += 1
    return True


async def _repeat(step: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        try:
            await step()
        except StoreUnavailable:
            pass  # the store logs the start and the end of an outage
        except Exception:
            log.exception("following the shared store failed, and is tried again")
        await asyncio.sleep(seconds)
