"""Getting a recipe's built model: from the cache, or else by building it."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from fuseline_planner.contract.plan import Plan
from fuseline_planner.contract.signature import Signature
from fuseline_service.building.messages import BuildJob, DeviceInfo
from fuseline_service.building.sharing import Sharing
from fuseline_service.building.supervision import run_build
from fuseline_service.errors import ServiceError
from fuseline_service.processes.jobs import OnStage
from fuseline_service.settings import Settings
from fuseline_service.store.caches import BuiltCache
from fuseline_service.store.data_dir import DataDir
from fuseline_service.store.records import BuildRecipe, BuiltModel
from fuseline_service.threads import to_thread_shielded

log = logging.getLogger(__name__)


class BuildOutcome(NamedTuple):
    built: BuiltModel
    plan_cached: bool


class Builder:
    def __init__(self, data: DataDir, device: DeviceInfo, settings: Settings) -> None:
        store = data.store
        self.cache = BuiltCache(
            store.objects, store.holds, device.target_key, settings.max_cache_bytes
        )
        self._cache_of_uploads = self.cache  # for the device that uploaded models run on
        self.sharing = Sharing(data, device.target_key)
        self._data = data
        self._device = device
        self._settings = settings
        # One build at a time: two would spoil each other's timings, and double the memory.
        self._turn = asyncio.Lock()
        self._queue: list[str] = []
        self._late_sweeps: set[asyncio.Task[None]] = set()

    def for_device(self, device: DeviceInfo) -> "Builder":
        """A builder for another device. The two run one build at a time between them."""
        other = Builder(self._data, device, self._settings)
        other._turn, other._queue = self._turn, self._queue
        # A sweep spares the default versions' built models only for the device of its cache.
        other._cache_of_uploads = self._cache_of_uploads
        return other

    def check_room(self, recipe: BuildRecipe) -> None:
        """Refuse a new version if too many builds are queued. Accepted ones are always built."""
        builds = set(self._queue)
        if recipe.key() not in builds and len(builds) >= self._settings.max_builds:
            raise ServiceError(
                "too_many_builds",
                f"builds that are running or waiting have reached the limit of {len(builds)};"
                " try again shortly, or raise FUSELINE_MAX_BUILDS",
            )

    @contextmanager
    def queued(self, recipe: BuildRecipe) -> Iterator[None]:
        """Counts the recipe as a build, once however many are waiting for it."""
        self._queue.append(entry := recipe.key())
        try:
            yield
        finally:
            self._queue.remove(entry)

    async def obtain(self, recipe: BuildRecipe, on_stage: OnStage) -> BuildOutcome:
        with self._data.store.holds.upload(recipe.upload):
            if built := await asyncio.to_thread(self.cache.get, recipe):
                return BuildOutcome(built, plan_cached=True)
            with self.queued(recipe):
                await self._fetch_files(recipe.upload)
                obtained = await self._build(recipe, on_stage)
            await self.sweep()
            return obtained

    async def sweep(self) -> None:
        """Free the disk of what was deleted, and of what passes the cache's limit."""
        try:
            await asyncio.to_thread(self._data.store.sweep, self._cache_of_uploads)
        except OSError as error:
            log.warning("unused files are kept, because of %s", error)

    async def _fetch_files(self, upload: str) -> None:
        """Cancelling can't stop the transfer's thread, so what it goes on to write is swept."""

        async def sweep_afterwards() -> None:
            await asyncio.gather(fetch, return_exceptions=True)
            await self.sweep()

        fetch = asyncio.create_task(self.sharing.fetch_files(upload))
        try:
            await asyncio.shield(fetch)
        except asyncio.CancelledError:
            self._late_sweeps.add(task := asyncio.create_task(sweep_afterwards()))
            task.add_done_callback(self._late_sweeps.discard)
            raise

    async def _build(self, recipe: BuildRecipe, on_stage: OnStage) -> BuildOutcome:
        async with self._turn, self._data.scratch() as scratch:
            if built := await asyncio.to_thread(self.cache.get, recipe):
                return BuildOutcome(built, plan_cached=True)
            given = await self.sharing.fetch_plan(recipe)
            refresh = recipe.replan is not None and not given
            job = await to_thread_shielded(self._lay_out, recipe, scratch, refresh)
            result = await run_build(job, scratch, self._settings, on_stage)
            plan = Plan.model_validate_json(result.plan)
            signature = Signature.model_validate_json(result.signature)
            output = Path(job.output)
            built = await to_thread_shielded(
                self.cache.put, recipe, plan, signature, output, linkable=result.linkable
            )
        if not (given and result.plan_cached):
            with suppress(ServiceError):  # other replicas then make their own
                await self.sharing.send_plan(recipe, plan)
        return BuildOutcome(built, result.plan_cached)

    def _lay_out(self, recipe: BuildRecipe, scratch: Path, refresh: bool) -> BuildJob:
        store = self._data.store
        upload = store.uploads.get(recipe.upload)
        samples = store.uploads.check_out_samples(upload, scratch / "samples")
        companions = store.uploads.check_out_companions(upload, scratch / "companions")
        return BuildJob(
            model=str(store.uploads.check_out_model(upload, scratch / "source", link=False)),
            samples=list(map(str, samples)),
            files={name: str(path) for name, path in companions.items()},
            output=str(scratch / "built"),
            journal=str(scratch / "journal"),
            target=self._device.name,
            options=recipe.parsed_options().model_dump_json(),
            threads=self._settings.threads,
            store=str(store.objects.root),
            refresh=refresh,
        )
