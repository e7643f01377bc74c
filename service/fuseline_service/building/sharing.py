"""Exchanges a build's files and plan with the shared store, if the service has one."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fuseline_planner.contract.digest import digest
from fuseline_planner.contract.plan import Plan
from fuseline_service.errors import ServiceError
from fuseline_service.store.caches import PlanStore
from fuseline_service.store.data_dir import DataDir
from fuseline_service.store.deposits import prefix_of
from fuseline_service.store.records import BuildRecipe, Version


class Sharing:
    """The caller holds the upload in the data directory's store."""

    def __init__(self, data: DataDir, target_key: str) -> None:
        self._data = data
        self._target_key = target_key
        self._plans = PlanStore(data.store.objects, refresh=False)

    async def fetch_files(self, upload: str) -> None:
        if not (shared := self._data.shared):
            return
        try:
            await asyncio.to_thread(self._data.store.check_whole, upload)
        except ServiceError:
            async with self._data.scratch() as scratch:
                await shared.run(shared.transfers.fetch, upload, scratch)

    async def fetch_plan(self, recipe: BuildRecipe) -> bool:
        """Whether a replica on like hardware had a plan for it, which is now in the plan cache."""
        if (shared := self._data.shared) and not shared.outage:
            with suppress(ServiceError):
                if found := await shared.run(shared.transfers.fetch_plan, recipe, self._target_key):
                    await asyncio.to_thread(self._plans.put, *found)
                    return True
        return False

    async def send_plan(self, recipe: BuildRecipe, plan: Plan) -> None:
        """Stores the plan beside every version that is recorded with this recipe."""
        if (shared := self._data.shared) and not shared.outage:
            for prefix in await shared.run(shared.transfers.prefixes_of, recipe):
                await self._send_plan(prefix, plan)

    @asynccontextmanager
    async def deposit(
        self, name: str, recipe: BuildRecipe, plan: Plan | None
    ) -> AsyncIterator[str | None]:
        """Send the files for a version that the block is to add. If it does not, they are swept."""
        if not (shared := self._data.shared):
            yield None
            return
        try:
            with shared.deposits.new() as deposit:
                await shared.run(shared.deposits.claim, name, deposit)
                await shared.run(shared.transfers.send, recipe.upload, prefix_of(name, deposit))
                if plan:
                    await self._send_plan(prefix_of(name, deposit), plan)
                yield deposit
        finally:
            shared.unswept.add(name)

    async def mend(self, name: str, version: Version) -> None:
        """Write a version's files again, since the shared copy may be damaged and ours is whole."""
        if shared := self._data.shared:
            prefix = prefix_of(name, version.deposit)
            await shared.run(shared.transfers.send, version.recipe.upload, prefix)

    async def _send_plan(self, prefix: str, plan: Plan) -> None:
        key = digest(plan.graph_hash, self._target_key)  # as the planner makes it
        if (shared := self._data.shared) and (
            decisions := await asyncio.to_thread(self._plans.get, key)
        ):
            await shared.run(shared.transfers.send_plan, prefix, self._target_key, key, decisions)
