"""Getting a recipe's built model: from the cache, or else by building it."""

import asyncio
from pathlib import Path
from typing import NamedTuple

from fuseline_planner.plan import Plan
from fuseline_planner.signature import Signature
from fuseline_service.building.messages import Build, Device
from fuseline_service.building.supervision import OnStage, run_build
from fuseline_service.settings import BuildLimits
from fuseline_service.store.caches import BuiltCache
from fuseline_service.store.data_dir import DataDir
from fuseline_service.store.records import BuiltModel, Recipe


class Obtained(NamedTuple):
    built: BuiltModel
    plan_cached: bool


class Builder:
    def __init__(self, data: DataDir, device: Device, limits: BuildLimits) -> None:
        self.cache = BuiltCache(data.store.objects, device.target_key)
        self._data = data
        self._device = device
        self._limits = limits
        # One build at a time: two would spoil each other's timings, and double the memory.
        self._turn = asyncio.Lock()

    async def obtain(self, recipe: Recipe, on_stage: OnStage) -> Obtained:
        if built := await asyncio.to_thread(self.cache.get, recipe):
            return Obtained(built, plan_cached=True)
        async with self._turn, self._data.scratch() as scratch:
            if built := await asyncio.to_thread(self.cache.get, recipe):
                return Obtained(built, plan_cached=True)
            job = await asyncio.to_thread(self._lay_out, recipe, scratch)
            answer = await run_build(job, scratch, self._limits, on_stage)
            plan = Plan.model_validate_json(answer.plan)
            signature = Signature.model_validate_json(answer.signature)
            output = Path(job.output)
            built = await asyncio.to_thread(self.cache.put, recipe, plan, signature, output)
            return Obtained(built, answer.plan_cached)

    def _lay_out(self, recipe: Recipe, scratch: Path) -> Build:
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
            threads=self._limits.threads,
            store=str(store.objects.root),
            refresh=recipe.replan is not None,
        )
