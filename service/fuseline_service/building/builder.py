"""Getting a recipe's built model: from the cache, or else by building it."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from fuseline_planner.contract.plan import Plan
from fuseline_planner.contract.signature import Signature
from fuseline_service.building.messages import Build, Device
from fuseline_service.building.sharing import Sharing
from fuseline_service.building.supervision import OnStage, run_build
from fuseline_service.errors import ServiceError
from fuseline_service.settings import Settings
from fuseline_service.store.caches import BuiltCache
from fuseline_service.store.data_dir import DataDir
from fuseline_service.store.records import BuiltModel, Recipe
from fuseline_service.threads import to_the_end

log = logging.getLogger(__name__)


class Obtained(NamedTuple):
    built: BuiltModel
    plan_cached: bool


class Builder:
    def __init__(self, data: DataDir, device: Device, settings: Settings) -> None:
        store = data.store
        self.cache = BuiltCache(
            store.objects, store.holds, device.target_key, settings.max_cache_bytes
        )
        self.sharing = Sharing(data, device.target_key)
        self._data = data
        self._device = device
        self._settings = settings
        # One build at a time: two would spoil each other's timings, and double the memory.
        self._turn = asyncio.Lock()
        self._queue: list[str] = []

    def check_room(self, recipe: Recipe) -> None:
        """For new versions alone: one that was accepted earlier always gets its turn."""
        builds = set(self._queue)
        if recipe.model_dump_json() not in builds and len(builds) >= self._settings.max_builds:
            raise ServiceError(
                "too_many_builds",
                f"builds that are running or waiting have reached the limit of {len(builds)};"
                " try again shortly, or raise FUSELINE_MAX_BUILDS",
            )

    @contextmanager
    def queued(self, recipe: Recipe) -> Iterator[None]:
        """Counts the recipe as a build, once however many are waiting for it."""
        self._queue.append(entry := recipe.model_dump_json())
        try:
            yield
        finally:
            self._queue.remove(entry)

    async def obtain(self, recipe: Recipe, on_stage: OnStage) -> Obtained:
        with self._data.store.holds.upload(recipe.upload):
            if built := await asyncio.to_thread(self.cache.get, recipe):
                return Obtained(built, plan_cached=True)
            with self.queued(recipe):
                await self.sharing.fetch_files(recipe.upload)
                obtained = await self._build(recipe, on_stage)
            await self.sweep()
            return obtained

    async def sweep(self) -> None:
        """Free the disk of what was deleted, and of what passes the cache's limit."""
        try:
            await asyncio.to_thread(self._data.store.sweep, self.cache)
        except OSError as error:
            log.warning("unused files are kept, because of %s", error)

    async def _build(self, recipe: Recipe, on_stage: OnStage) -> Obtained:
        async with self._turn, self._data.scratch() as scratch:
            if built := await asyncio.to_thread(self.cache.get, recipe):
                return Obtained(built, plan_cached=True)
            given = await self.sharing.fetch_plan(recipe)
            refresh = recipe.replan is not None and not given
            job = await to_the_end(self._lay_out, recipe, scratch, refresh)
            answer = await run_build(job, scratch, self._settings, on_stage)
            plan = Plan.model_validate_json(answer.plan)
            signature = Signature.model_validate_json(answer.signature)
            output = Path(job.output)
            built = await to_the_end(self.cache.put, recipe, plan, signature, output)
        if not (given and answer.plan_cached):
            with suppress(ServiceError):  # other replicas then make their own
                await self.sharing.send_plan(recipe, plan)
        return Obtained(built, answer.plan_cached)

    def _lay_out(self, recipe: Recipe, scratch: Path, refresh: bool) -> Build:
        store = self._data.store
        upload = store.uploads.get(recipe.upload)
        samples = store.uploads.check_out_samples(upload, scratch / "samples")
        return Build(
            model=str(store.uploads.check_out_model(upload, scratch / "source", link=False)),
            samples=list(map(str, samples)),
            output=str(scratch / "built"),
            journal=str(scratch / "journal"),
            target=self._device.name,
            options=recipe.options.model_dump_json(),
            threads=self._settings.threads,
            store=str(store.objects.root),
            refresh=refresh,
        )
