"""What an operator does to models: upload, replan, switch and delete."""

import asyncio
import logging
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fuseline_planner.options import Options
from fuseline_service.errors import ServiceError
from fuseline_service.models.deployment import Deployment
from fuseline_service.models.registry import Registry
from fuseline_service.store.records import Failure, Model, Recipe, Upload, Version

log = logging.getLogger(__name__)


class Rollout(NamedTuple):
    wait: bool
    activate: bool


class Published(NamedTuple):
    number: int
    new: bool
    already_planned: bool = False


class Lifecycle:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._machine = registry.machine
        self._store = registry.machine.data.store

    def resume(self) -> None:
        """Go on with the builds that were accepted before the service last stopped."""
        for model, number, deployment in self._registry.deployments():
            if model.versions[number].state == "building":
                self._registry.in_background(self._finish_quietly(model.name, number, deployment))

    async def upload(
        self,
        name: str,
        upload: Upload,
        files: Mapping[str, Path],
        options: Options,
        rollout: Rollout,
        replan: str | None = None,
    ) -> Published:
        options.check_target(self._machine.device.kind)
        published = None
        try:
            digest = await asyncio.to_thread(self._store.hold, upload, files)
            recipe = Recipe(upload=digest, options=options, replan=replan)
            published = await self._publish(name, recipe, rollout)
            if rollout.activate and self._registry.model(name).unloaded:
                await self._registry.commit(name, lambda model: setattr(model, "unloaded", False))
            return published
        finally:
            await asyncio.to_thread(self._store.release, upload)
            if published is None:
                await asyncio.to_thread(self._store.sweep)

    async def replan(
        self, name: str, number: int | None, options: Options | None, rollout: Rollout
    ) -> Published:
        model = self._registry.model(name)
        old = model.versions[model.number(number)].recipe
        upload = await asyncio.to_thread(self._store.uploads.get, old.upload)
        return await self.upload(
            name, upload, {}, options or old.options, rollout, replan=uuid.uuid4().hex
        )

    async def configure(
        self, name: str, default: int | None, settings: Mapping[str, int | None]
    ) -> None:
        """The workers that are to serve are up and warm first. If one is not, nothing changes."""
        model, serving = self._registry.model(name), None
        if default is not None or ("workers" in settings and model.default_version):
            serving = self._registry.servable(model, model.number(default))

        def change(model: Model) -> None:
            number = model.number(default)
            if default is not None:
                model.default_version, model.unloaded = number, False
                model.versions[number].activate = True
            model.settings = model.settings.model_copy(update=settings)

        try:
            if serving:
                workers = max(settings.get("workers") or 0, model.settings.workers)
                serving.scheduler.set_copies(workers)
                await serving.load()
            await self._registry.commit(name, change)
        finally:
            if serving:
                with suppress(ServiceError):  # the model was deleted meanwhile
                    serving.configure(self._registry.model(name).settings)

    async def unload(self, name: str) -> None:
        """Stop serving a model, if there is one of that name. Its versions and settings stay."""
        if name not in (model.name for model in self._registry.models()):
            return
        await self._registry.commit(name, lambda model: setattr(model, "unloaded", True))
        for model, _, deployment in self._registry.deployments():
            if model.name == name and model.unloaded:
                # Ceasing to be resident also ends the stay of a version that was loaded on demand.
                deployment.scheduler.set_resident(True)
                deployment.scheduler.set_resident(False)

    async def delete(self, name: str, number: int | None) -> None:
        self._registry.model(name)
        await self._registry.commit(
            name, lambda m: m.remove(list(m.versions) if number is None else [m.number(number)])
        )
        await asyncio.to_thread(self._store.sweep)

    async def _publish(self, name: str, recipe: Recipe, rollout: Rollout) -> Published:
        known = next((model for model in self._registry.models() if model.name == name), None)
        if known and (number := _repeated(known, recipe, rollout.activate)):
            deployment = self._registry.deployment(known, number)
            if planned := deployment.built is not None:
                self._machine.metrics.plan_cache_asked(hit=True)
            if rollout.wait and known.versions[number].state == "building":
                await self._finish(name, number, deployment)
            elif rollout.wait:
                await deployment.load()
            return Published(number, new=False, already_planned=planned)

        deployment = Deployment(self._machine, name, recipe)
        if known:
            deployment.configure(known.settings)
        if rollout.wait:
            return await self._publish_once_loaded(name, recipe, rollout.activate, deployment)
        version = Version(recipe=recipe, state="building", activate=rollout.activate)
        number = await self._registry.commit(name, lambda model: model.add(version), deployment)
        self._registry.in_background(self._finish_quietly(name, number, deployment))
        return Published(number, new=True)

    async def _publish_once_loaded(
        self, name: str, recipe: Recipe, activate: bool, deployment: Deployment
    ) -> Published:
        """Nothing is recorded before the version can serve, so a failure leaves no trace."""

        def change(model: Model) -> Published:
            # A retry may have overtaken this upload.
            if (twin := _repeated(model, recipe, activate)) is not None:
                model.settle(twin, "ready")
                return Published(twin, new=False)
            return Published(
                model.add(Version(recipe=recipe, state="ready", activate=activate)), new=True
            )

        published = None
        try:
            await deployment.load()
            published = await self._registry.commit(name, change, deployment)
        finally:
            if not (published and published.new):
                await deployment.scheduler.close(ServiceError("not_ready", "the upload ended"))
        if published.new:
            self._announce(name, published.number, deployment)
        return published

    async def _finish(self, name: str, number: int, deployment: Deployment) -> None:
        """Settle a version that is recorded as building."""
        failure = None
        try:
            await deployment.load()
        except ServiceError as error:
            failure = Failure(code=error.code, message=str(error))

        def change(model: Model) -> bool:
            version = model.versions[model.number(number)]
            if building := version.state == "building":
                version.failure = failure
                model.settle(number, "failed" if failure else "ready")
            return building

        settled = await self._registry.commit(name, change)
        if failure:
            raise ServiceError(failure.code, failure.message)
        if settled:
            self._announce(name, number, deployment)

    async def _finish_quietly(self, name: str, number: int, deployment: Deployment) -> None:
        with suppress(ServiceError):  # it is in the record, or the version was deleted
            await self._finish(name, number, deployment)

    def _announce(self, name: str, number: int, deployment: Deployment) -> None:
        assert deployment.built
        counts = deployment.built.plan.counts
        self._machine.metrics.built(name, number, deployment.build_seconds)
        log.log(
            logging.WARNING if counts.unexpected_fallback else logging.INFO,
            "model %r version %d is ready: %d applied, %d fallback, %d of them unexpected",
            *(name, number, counts.applied, counts.fallback, counts.unexpected_fallback),
        )


def _repeated(model: Model, recipe: Recipe, activate: bool) -> int | None:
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
        if (version.recipe.upload, version.recipe.options) == (recipe.upload, recipe.options):
            return number
    return None
