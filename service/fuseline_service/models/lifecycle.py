"""What an operator does to models: upload, replan, switch and delete."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from fuseline_planner.contract.options import Options
from fuseline_service.errors import ServiceError
from fuseline_service.models.deployment import Deployment
from fuseline_service.models.pending import PendingBuilds
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.models.replication import Replication
from fuseline_service.store.objects import StoreUnavailable
from fuseline_service.store.records import BuildRecipe, Model, UploadManifest, Version

_RESERVE_CHECK_SECONDS = 5


class Rollout(NamedTuple):
    wait: bool
    activate: bool


class PublishedVersion(NamedTuple):
    number: int
    new: bool
    already_planned: bool = False


class Lifecycle:
    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._machine = registry.machine
        self._builder = registry.machine.builder
        self._store = registry.machine.data.store
        self._shared = registry.machine.data.shared
        self._pending = PendingBuilds(registry)

    def resume(self) -> None:
        """Go on with the builds that were accepted earlier, and follow any other replicas."""
        if self._shared:
            Replication(self._registry, self._shared, self._pending).start()
            return
        for model, number, _ in self._registry.deployments():
            if model.versions[number].state == "building":
                self._pending.start(model.name, number)
        self._registry.in_background(self._keep_reserve())

    async def upload(
        self,
        name: str,
        upload: UploadManifest,
        files: Mapping[str, Path],
        options: Options,
        rollout: Rollout,
    ) -> PublishedVersion:
        options.check_target(self._machine.device.kind)
        await self.catch_up()
        recipe = _recipe(upload, options)
        known = self._registry.record(name)
        number = _repeated(known, recipe, rollout.activate) if known else None
        if number is None:
            self._builder.check_room(recipe)
        async with self._holding(recipe, builds=number is None):
            await asyncio.to_thread(self._store.keep, upload, files)
            return await self._publish(name, recipe, rollout)

    def serving(self, name: str, upload: UploadManifest, options: Options) -> int | None:
        """The version that serves these very files and options by default, if one does."""
        known = self._registry.record(name)
        number = known and _repeated(known, _recipe(upload, options), activate=True)
        if known and number and known.is_resident(number):
            return number if self._registry.deployment(known, number).pool.loaded else None
        return None

    async def replan(
        self, name: str, number: int | None, options: Options | None, rollout: Rollout
    ) -> PublishedVersion:
        await self.catch_up()
        model = self._registry.record(name) or self._registry.model(name)
        old = model.versions[model.number(number)].recipe
        options = options or old.parsed_options()
        options.check_target(self._machine.device.kind)
        recipe = BuildRecipe(upload=old.upload, options=options.given(), replan=uuid.uuid4().hex)
        self._builder.check_room(recipe)
        async with self._holding(recipe, builds=True):
            await self._builder.sharing.fetch_files(recipe.upload)
            upload = await asyncio.to_thread(self._store.check_whole, recipe.upload)
            with_defaults = options.for_upload(has_companions=bool(upload.files)).given()
            recipe = recipe.model_copy(update={"options": with_defaults})
            return await self._publish(name, recipe, rollout)

    async def configure(
        self, name: str, default: int | None, settings: Mapping[str, int | None]
    ) -> None:
        """The workers that are to serve are up and warm first. If one is not, nothing changes."""
        await self.catch_up()
        while True:
            serving = self._registry.model(name).default_version
            try:
                return await self._configure(name, default, settings)
            except ServiceError as error:
                # Settings belong to the model, so they go on to a deleted default's successor.
                deleted = error.code == "version_not_found" and default is None
                if not deleted or self._registry.model(name).default_version == serving:
                    raise

    async def _configure(
        self, name: str, default: int | None, settings: Mapping[str, int | None]
    ) -> None:
        model, serving = self._registry.model(name), None
        if default is not None or ("workers" in settings and model.default_version):
            serving = self._registry.servable(model, model.number(default))

        def change(model: Model) -> None:
            number = model.number(default)
            if default is not None:
                model.make_default(number)
                model.unloaded = False
            model.settings = model.settings.model_copy(update=settings)

        try:
            if serving:
                serving.pool.set_copies(settings.get("workers") or model.settings.workers)
                await serving.load()
            await self._registry.commit(name, change)
        finally:
            if serving:
                with suppress(ServiceError):  # the model was deleted meanwhile
                    serving.configure(self._registry.model(name).settings)

    async def unload(self, name: str) -> None:
        """Stop serving a model, if there is one of that name. Its versions and settings stay."""
        await self.catch_up()
        if self._registry.record(name):
            await self._registry.commit(name, lambda m: setattr(m, "unloaded", bool(m.versions)))

    async def delete(self, name: str, number: int | None) -> None:
        await self.catch_up()
        self._registry.model(name)
        await self._registry.commit(
            name, lambda m: m.remove(list(m.versions) if number is None else [m.number(number)])
        )
        await self._builder.sweep()
        if self._shared:
            await self._shared.sweep(name)

    async def catch_up(self) -> None:
        """A change starts from what the shared store says now, or is refused at once."""
        if self._shared:
            if self._shared.outage:
                raise StoreUnavailable(self._shared.outage.reason)
            await self._shared.check()
            await self._registry.refresh()

    async def _keep_reserve(self) -> None:
        """Room may come back without our doing. A shared store sees to this at each check."""
        while True:
            await asyncio.sleep(_RESERVE_CHECK_SECONDS)
            await asyncio.to_thread(self._store.objects.keep_reserve)

    @asynccontextmanager
    async def _holding(self, recipe: BuildRecipe, *, builds: bool) -> AsyncIterator[None]:
        """Keep an upload's files and its place among the builds, then sweep what it left.

        A cancelled upload leaves that to the next start, as its record may still be on its way.
        """
        place = self._builder.queued(recipe) if builds else nullcontext()
        try:
            with self._store.holds.upload(recipe.upload), place:
                yield
        except Exception:
            await self._builder.sweep()
            raise
        await self._builder.sweep()

    async def _publish(self, name: str, recipe: BuildRecipe, rollout: Rollout) -> PublishedVersion:
        known = self._registry.record(name)
        if known and (number := _repeated(known, recipe, rollout.activate)):
            published = await self._publish_again(known, number, rollout.wait)
        else:
            deployment = Deployment(self._machine, name, recipe)
            if known:
                deployment.configure(known.settings)
            publish = self._publish_once_loaded if rollout.wait else self._publish_at_once
            published = await publish(name, recipe, rollout.activate, deployment)
        if rollout.activate and self._registry.model(name).unloaded:
            await self._registry.commit(name, lambda model: setattr(model, "unloaded", False))
        return published

    async def _publish_again(self, model: Model, number: int, wait: bool) -> PublishedVersion:
        version, deployment = model.versions[number], self._registry.deployment(model, number)
        if planned := deployment.built is not None:
            self._machine.metrics.plan_cache_asked(hit=True)
        await self._builder.sharing.mend(model.name, version)
        if wait and version.state == "building":
            await self._pending.finish(model.name, number, deployment)
        elif wait:
            await deployment.load()
            await self._registry.hand_over(model.name)
        return PublishedVersion(number, new=False, already_planned=planned)

    async def _publish_at_once(
        self, name: str, recipe: BuildRecipe, activate: bool, deployment: Deployment
    ) -> PublishedVersion:
        async with self._builder.sharing.deposit(name, recipe, None) as deposit:
            version = Version(recipe=recipe, state="building", activate=activate, deposit=deposit)
            number = await self._registry.commit(
                name, lambda model: model.add(version), lambda number: {number: deployment}
            )
        self._pending.start(name, number)
        return PublishedVersion(number, new=True)

    async def _publish_once_loaded(
        self, name: str, recipe: BuildRecipe, activate: bool, deployment: Deployment
    ) -> PublishedVersion:
        """Nothing is recorded before the version can serve, so a failure leaves no trace."""

        def change(model: Model) -> PublishedVersion:
            # A retry may have overtaken this upload.
            if not model.holding(deposit) and (twin := _repeated(model, recipe, activate)):
                model.settle(twin, "ready")
                return PublishedVersion(twin, new=False)
            version = Version(recipe=recipe, state="ready", activate=activate, deposit=deposit)
            return PublishedVersion(model.add(version), new=True)

        published = None
        try:
            built = await deployment.load()
            async with self._builder.sharing.deposit(name, recipe, built.plan) as deposit:
                published = await self._registry.commit(
                    name, change, lambda done: {done.number: deployment} if done.new else {}
                )
        finally:
            if not (published and published.new):
                await deployment.pool.close(ServiceError("not_ready", "the upload ended"))
        if published.new:
            self._pending.announce(name, published.number, deployment)
        elif (model := self._registry.record(name)) and published.number in model.versions:
            await self._registry.deployment(model, published.number).load()
            await self._registry.hand_over(name)
        return published


def _recipe(upload: UploadManifest, options: Options) -> BuildRecipe:
    options = options.for_upload(has_companions=bool(upload.files))
    return BuildRecipe(upload=upload.digest(), options=options.given())


def _repeated(model: Model, recipe: BuildRecipe, activate: bool) -> int | None:
    """The version that already is, or is about to be, what this upload asks for."""
    if recipe.replan:
        return None
    newest = max(model.versions, default=None)
    pending = (
        newest is not None
        and model.versions[newest].state == "building"
        and model.versions[newest].activate
    )
    current = newest if pending else model.default_version
    for number in (current,) if activate else (current, newest):
        if number is None or (version := model.versions[number]).state == "failed":
            continue
        if version.recipe.model_copy(update={"replan": None}).key() == recipe.key():
            return number
    return None
