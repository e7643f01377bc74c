"""What an operator does to models: upload, replan, switch and delete."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from fuseline_planner.contract.options import Options
from fuseline_service.errors import ServiceError
from fuseline_service.models.config.interface import Interface
from fuseline_service.models.deployment import Deployment
from fuseline_service.models.pending import PendingBuilds, announce
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.models.replication import Replication
from fuseline_service.store.objects import StoreUnavailable
from fuseline_service.store.records import BuildRecipe, Model, TritonConfig, UploadManifest, Version

_RESERVE_CHECK_SECONDS = 5


class Rollout(NamedTuple):
    wait: bool
    activate: bool
    number: int | None = None  # of the version; None is the next
    config: TritonConfig | None = None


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
        self.check_writable(name)
        options.check_target(self._machine.device.kind)
        await self.catch_up()
        recipe = recipe_of(upload, options)
        known = self._registry.record(name)
        number = _repeated(known, recipe, rollout) if known else None
        if number is None:
            _check_number(known, rollout.number)
            self._builder.check_room(recipe)
        async with self._holding(recipe, builds=number is None):
            await asyncio.to_thread(self._store.keep, upload, files)
            return await self._publish(name, recipe, rollout)

    def serving(self, name: str, upload: UploadManifest, options: Options) -> int | None:
        """The version that serves these very files and options by default, if one does."""
        known = self._registry.record(name)
        number = known and _repeated(known, recipe_of(upload, options), Rollout(True, True))
        if known and number and known.is_resident(number):
            return number if self._registry.deployment(known, number).pool.loaded else None
        return None

    async def replan(
        self, name: str, number: int | None, options: Options | None, rollout: Rollout
    ) -> PublishedVersion:
        self.check_writable(name)
        await self.catch_up()
        model = self._registry.record(name) or self._registry.model(name)
        replaced = model.versions[model.number(number)]
        old, rollout = replaced.recipe, rollout._replace(config=rollout.config or replaced.config)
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

    async def set_config(
        self, name: str, numbers: Collection[int], config: TritonConfig | None
    ) -> None:
        """Raises unless the config fits each of these versions."""
        if config:
            for number in numbers:
                model = self._registry.model(name)
                deployment = self._registry.servable(model, model.number(number))
                Interface(config, (deployment.built or await deployment.load()).signature)

        def change(model: Model) -> None:
            for version in (model.versions[model.number(number)] for number in numbers):
                version.config, version.excluded = config, False

        await self._registry.commit(name, change)

    async def exclude_others(self, name: str, numbers: Collection[int]) -> None:
        """The other versions keep their files, but take no requests."""

        def change(model: Model) -> None:
            for number, version in model.versions.items():
                version.excluded = number not in (*numbers, model.default_version)

        await self._registry.commit(name, change)

    def check_writable(self, name: str) -> None:
        if name in self._registry.mounted:
            raise ServiceError(
                "read_only",
                f"model {name!r} comes from --model-repository, which is read only; change its"
                f" folder and POST /v2/repository/models/{name}/load, or use another name",
            )

    async def unload(self, name: str) -> None:
        """Stop serving a model, if there is one of that name. Its versions and settings stay."""
        await self.catch_up()
        if self._registry.record(name):
            change = self._registry.commit(name, lambda m: setattr(m, "unloaded", bool(m.versions)))
            await self._registry.run_to_end(change)

    async def delete(self, name: str, number: int | None) -> None:
        self.check_writable(name)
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
        """Restore the disk reserve once there is room. A shared store does this at each check."""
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
        if known and (number := _repeated(known, recipe, rollout)):
            published = await self._publish_again(known, number, rollout.wait)
        else:
            deployment = Deployment(self._machine, name, recipe, rollout.config)
            if known:
                deployment.configure(known.settings)
            publish = self._publish_once_loaded if rollout.wait else self._publish_at_once
            published = await publish(name, recipe, rollout, deployment)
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
        self, name: str, recipe: BuildRecipe, rollout: Rollout, deployment: Deployment
    ) -> PublishedVersion:
        async with self._builder.sharing.deposit(name, recipe, None) as deposit:
            version = _version(recipe, "building", rollout, deposit)
            number = await self._registry.commit(
                name, lambda model: model.add(version), lambda number: {number: deployment}
            )
        self._pending.start(name, number)
        return PublishedVersion(number, new=True)

    async def _publish_once_loaded(
        self, name: str, recipe: BuildRecipe, rollout: Rollout, deployment: Deployment
    ) -> PublishedVersion:
        """Nothing is recorded before the version can serve, so a failure leaves no trace."""

        def change(model: Model) -> PublishedVersion:
            # A retry may have overtaken this upload.
            if not model.holding(deposit) and (twin := _repeated(model, recipe, rollout)):
                model.settle(twin, "ready")
                return PublishedVersion(twin, new=False)
            if not model.holding(deposit):
                _check_number(model, rollout.number)
            version = _version(recipe, "ready", rollout, deposit)
            return PublishedVersion(model.add(version, rollout.number), new=True)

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
            announce(self._machine.metrics, name, published.number, deployment)
        elif (model := self._registry.record(name)) and published.number in model.versions:
            await self._registry.deployment(model, published.number).load()
            await self._registry.hand_over(name)
        return published


def recipe_of(upload: UploadManifest, options: Options) -> BuildRecipe:
    options = options.for_upload(has_companions=bool(upload.files))
    return BuildRecipe(upload=upload.digest(), options=options.given())


def _check_number(model: Model | None, number: int | None) -> None:
    if model and number and number <= model.last_version:
        raise ServiceError(
            "unsupported_feature",
            f"model {model.name!r} has had versions up to {model.last_version}, and a number is"
            f" never used again; put the files in 'file:{model.last_version + 1}/' or higher",
        )


def _version(
    recipe: BuildRecipe, state: Literal["building", "ready"], rollout: Rollout, deposit: str | None
) -> Version:
    activate, config = rollout.activate, rollout.config
    return Version(recipe=recipe, state=state, activate=activate, deposit=deposit, config=config)


def _repeated(model: Model, recipe: BuildRecipe, rollout: Rollout) -> int | None:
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
    candidates = (current,) if rollout.activate else (current, newest)
    for number in (rollout.number,) if rollout.number else candidates:
        if (version := model.versions.get(number or 0)) is None or version.state == "failed":
            continue
        if version.recipe.model_copy(update={"replan": None}).key() == recipe.key():
            return number
    return None
