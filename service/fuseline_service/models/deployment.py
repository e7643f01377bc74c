"""One recipe on this machine: its built model, and the scheduler that runs it."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from fuseline_service.building.builder import Builder
from fuseline_service.building.messages import Device
from fuseline_service.errors import ServiceError
from fuseline_service.inference.executions import Executions
from fuseline_service.inference.messages import Load
from fuseline_service.inference.scheduler import Scheduler
from fuseline_service.inference.worker import Worker, start_worker
from fuseline_service.metrics import Metrics
from fuseline_service.store.data_dir import DataDir
from fuseline_service.store.records import BuiltModel, Recipe


@dataclass(frozen=True)
class Machine:
    """What all deployments share."""

    data: DataDir
    device: Device
    threads: int
    builder: Builder
    metrics: Metrics


class Deployment:
    def __init__(self, machine: Machine, name: str, recipe: Recipe) -> None:
        self._machine = machine
        self._recipe = recipe
        self.scheduler = Scheduler(
            name, self._start_worker, lambda: machine.metrics.worker_restarted(name)
        )
        self.executions = Executions()
        self.built: BuiltModel | None = None
        self.plan_cached = False
        self.build_seconds = 0.0
        self.fallbacks: Counter[tuple[str, str]] = Counter()  # partitions, by engine and code

    async def load(self) -> BuiltModel:
        """Build the model if the cache lacks it, and start its worker."""
        await self.scheduler.load()
        assert self.built
        return self.built

    async def recall(self) -> None:
        """Learn the plan from the cache if it is there, building and starting nothing."""
        if built := await asyncio.to_thread(self._machine.builder.cache.get, self._recipe):
            self._adopt(built, plan_cached=True)

    def _adopt(self, built: BuiltModel, plan_cached: bool) -> None:
        self.built, self.plan_cached = built, plan_cached
        self.fallbacks = Counter(
            (part.engine, part.fallback.code) for part in built.plan.partitions if part.fallback
        )
        self._machine.metrics.plan_cache_asked(hit=plan_cached)

    async def _check_out(self, folder: Path) -> bool:
        cache = self._machine.builder.cache
        return self.built is not None and await asyncio.to_thread(
            cache.check_out, self._recipe, self.built, folder
        )

    @asynccontextmanager
    async def _start_worker(self) -> AsyncIterator[Worker]:
        machine = self._machine
        async with machine.data.scratch() as scratch:
            # A check-out that finds damage drops the entry, so `obtain` then builds afresh.
            for attempt in range(3):
                if await self._check_out(folder := scratch / f"built-{attempt}"):
                    break
                if attempt == 2:
                    raise ServiceError("damaged_store", "the store does not keep what it is given")
                start = time.monotonic()
                self._adopt(*await machine.builder.obtain(self._recipe))
                self.build_seconds = time.monotonic() - start
            load = Load(
                built=str(folder),
                store=str(machine.data.store.objects.root),
                upload=self._recipe.upload,
                source=str(scratch / "source"),
                threads=machine.threads,
                device=machine.device.index,
            )
            async with start_worker(load) as worker:
                yield worker
