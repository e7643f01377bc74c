"""The models as this process serves them: the store's records, each version with a deployment."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from fuseline_service.errors import ServiceError, suggest
from fuseline_service.models.compatibility import breaking_changes
from fuseline_service.models.deployment import Deployment, Machine
from fuseline_service.store.objects import StoreUnavailable
from fuseline_service.store.records import Model

log = logging.getLogger(__name__)

T = TypeVar("T")


class ModelRegistry:
    """Serves each model as its record says, except that a replica keeps its default version until
    the one that another replica has chosen is warm here.
    """

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._shared = machine.data.shared
        self._records: dict[str, Model] = {}
        self._models: dict[str, Model] = {}  # as they are served
        self._deployments: dict[str, dict[int, Deployment]] = {}
        self._committing = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._faults: set[str] = set()  # that have been logged
        self._has_read = False
        self.restored = asyncio.Event()
        self.awaited: set[str] = set()  # models that the command line names, until they serve
        # The models of `--model-repository`. Their records are in memory, and hide stored ones.
        self.mounted: set[str] = set()

    def models(self) -> list[Model]:
        return [self._models[name] for name in sorted(self._models)]

    def model(self, name: str) -> Model:
        if name not in self._models:
            self._check_read()
            if name in self.awaited:
                raise _still_loading(name)
            hint = suggest(name, self._models) if self._models else "upload one to POST /models"
            raise ServiceError("model_not_found", f"there is no model {name[:200]!r}; {hint}")
        return self._models[name]

    def record(self, name: str) -> Model | None:
        """What the store last said of a model that has versions."""
        return self._records[name] if name in self._models else None

    def damaged_records(self) -> int:
        """As of the last reading of the store."""
        return len(self._faults)

    def defaults(self) -> dict[Deployment, str]:
        """The deployments that the records want loaded, with their models' names."""
        return {
            deployment: model.name
            for model, number, deployment in self.deployments()
            if self._records[model.name].is_resident(number)
        }

    def deployment(self, model: Model, number: int) -> Deployment:
        return self._deployments[model.name][number]

    def deployments(self) -> Iterator[tuple[Model, int, Deployment]]:
        for model in self.models():
            for number, deployment in self._deployments[model.name].items():
                yield model, number, deployment

    def servable(self, model: Model, number: int, *, by_default: bool = False) -> Deployment:
        """The version's deployment, provided that its upload has been accepted."""
        version = model.versions[number]
        if version.failure:
            outcome = "is unavailable" if model.name in self.mounted else "failed to build"
            fault = f"{outcome}: {version.failure.message}"
        elif unsupported := self.deployment(model, number).unsupported:
            fault = f"can't be served: {unsupported}"
        elif version.state == "building":
            fault = "is still building; try again shortly"
        elif by_default and model.default_version is None:
            fault = "is not active; ask for it by `version`, or PATCH default_version"
        else:
            return self.deployment(model, number)
        raise ServiceError("not_ready", f"version {number} of model {model.name!r} {fault}")

    def answering(self, model: Model, asked: int | None) -> Deployment:
        """The deployment that a request for this version, or for none, goes to."""
        number = model.number(asked)
        if model.unloaded:
            remedy = f"POST /v2/repository/models/{model.name}/load serves it again"
            raise ServiceError("not_ready", f"model {model.name!r} is unloaded; {remedy}")
        if model.versions[number].excluded:
            message = f"the version_policy of model {model.name!r} leaves out version {number}"
            raise ServiceError("version_not_found", message)
        return self.servable(model, number, by_default=asked is None)

    def check_restored(self) -> None:
        if not self.restored.is_set():
            self._check_read()
            raise ServiceError("not_ready", "stored models are still loading; try again shortly")
        if self.awaited:
            raise _still_loading(min(self.awaited))

    async def restore(self) -> None:
        """Read the store. Default versions go on loading after this returns, until `restored`."""
        if self._shared and not self._shared.outage:
            with suppress(StoreUnavailable):
                await self.refresh()
        if not self._has_read and (not self._shared or self._shared.mirrored):
            await self._take(*await asyncio.to_thread(self.machine.data.store.catalog.read))

    async def refresh(self) -> None:
        """Follow what other replicas have written."""
        if shared := self._shared:
            async with self._committing:
                await self._take(*await shared.run(shared.catalog.read))

    async def commit(
        self,
        name: str,
        change: Callable[[Model], T],
        added: Callable[[T], Mapping[int, Deployment]] = lambda result: {},
    ) -> T:
        """Change a model's record, then what is served. `added` gives new versions deployments."""

        def change_and_compare(model: Model) -> tuple[T, list[str]]:
            replaced, result = model.default_version, change(model)
            deployments = {**self._deployments.get(name, {}), **added(result)}
            return result, _note_breaking_changes(model, replaced, deployments)

        async with self._committing:
            record, (result, warnings) = await self._update(name, change_and_compare)
            for warning in warnings:
                log.warning(
                    "model %r version %s is now the default, and may break callers: %s",
                    *(name, record.default_version, warning),
                )
            removed = self._follow(record, added(result))
            await self._mirror(name)
        await _close_deleted(removed)
        return result

    async def mount(self, record: Model, deployments: Mapping[int, Deployment]) -> None:
        """Serve a model of the model repository, in place of what had its name."""
        async with self._committing:
            self.mounted.add(record.name)
            removed = self._follow(record, deployments)
        await _close_deleted(removed)

    async def hand_over(self, name: str) -> None:
        """Switch to the record's default version, if that has become warm."""
        async with self._committing:
            if self._models.get(name, self._records[name]) != self._records[name]:
                self._follow(self._records[name], {})
                await self._mirror(name)

    def in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def run_to_end(self, change: Coroutine[Any, Any, None]) -> None:
        """gRPC cancels a call whose client has left, which must not stop a change halfway."""
        task = self.in_background(change)
        # Retrieve any exception, or asyncio would log it as unhandled once the client has left.
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        await asyncio.shield(task)

    async def close(self) -> None:
        """The server has given requests their time by now, so nobody waits for what still runs."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        stopping = ServiceError("not_ready", "the service is stopping")
        pools = [deployment.pool for *_, deployment in self.deployments()]
        await asyncio.gather(*(each.close(stopping, drain=False) for each in pools))
        await self.machine.templates.close()

    async def _update(self, name: str, change: Callable[[Model], T]) -> tuple[Model, T]:
        if name in self.mounted:
            record = self._records[name].model_copy(deep=True)
            return record, change(record)
        if shared := self._shared:
            return await shared.run(shared.catalog.update, name, change)
        return await asyncio.to_thread(self.machine.data.store.catalog.update, name, change)

    def _check_read(self) -> None:
        if not self._has_read:
            raise StoreUnavailable("it has never answered")

    async def _take(self, records: list[Model], faults: list[ServiceError]) -> None:
        for fault in set(map(str, faults)) - self._faults:
            log.error("%s", fault)
        self._faults = set(map(str, faults))
        if not faults:  # a record that can't be read may be of a model that serves
            vanished = self._models.keys() - {record.name for record in records}
            records = [*records, *(Model(name=name) for name in vanished)]
        if self._shared and not self._has_read:  # what the mirror has of models that are gone
            mirrored, _ = await asyncio.to_thread(self.machine.data.store.catalog.read)
            gone = {model.name for model in mirrored} - {record.name for record in records}
            records = [*records, *(Model(name=name) for name in gone)]
        for record in records:
            if record.name in self.mounted and record.versions and not self._has_read:
                log.warning("the stored model %r is hidden by the model repository's", record.name)
        records = [record for record in records if record.name not in self.mounted]
        changed = [record for record in records if record != self._records.get(record.name)]
        removed = []
        for record in changed:
            removed += self._follow(record, await self._recalled(record))
            await self._mirror(record.name)
        if removed:
            self.in_background(self._close_and_sweep(removed))
        if not self._has_read:
            self._has_read = True
            self.in_background(self._load_defaults())

    async def _recalled(self, record: Model) -> dict[int, Deployment]:
        """Deployments for the ready versions that are new here, with what the cache knows."""
        known, fresh = self._deployments.get(record.name, {}), {}
        for number, version in record.versions.items():
            if version.state == "ready" and number not in known:
                fresh[number] = Deployment(self.machine, record.name, version.recipe)
                await fresh[number].recall()
        return fresh

    def _follow(self, record: Model, fresh: Mapping[int, Deployment]) -> list[Deployment]:
        """Serve what the record says, in one step. Returns the deployments that it drops."""
        name = record.name
        before, previous = self._models.pop(name, Model(name=name)), self._deployments.pop(name, {})
        # A store that is restored from a backup may give a number to other files.
        kept = {
            number: previous.pop(number)
            for number, version in record.versions.items()
            if number in previous
            and before.versions[number].recipe.key() == version.recipe.key()
            and not (name in self.mounted and number in fresh)  # it has moved to another device
        }
        deployments = {
            number: kept.get(number)
            or fresh.get(number)
            or Deployment(self.machine, name, v.recipe)
            for number, v in record.versions.items()
        }
        served = self._records[name] = record
        old, new = (
            kept.get(before.default_version or 0),
            deployments.get(record.default_version or 0),
        )
        replicated = self._shared and name not in self.mounted
        serving = replicated and old and not (old.pool.failure or before.unloaded)
        if serving and new and not (new.pool.loaded or record.unloaded):
            served = record.model_copy(update={"default_version": before.default_version})
        self.machine.metrics.follow(name, set(deployments))
        if deployments:
            self._models[name], self._deployments[name] = served, deployments
        for number, deployment in deployments.items():
            deployment.number = number
            deployment.set_config(record.versions[number].config)
            deployment.configure(record.settings)
            if record.unloaded and not before.unloaded:
                # Turning residency on and then off also unloads a version loaded on demand.
                deployment.pool.set_resident(True)
            resident = record.is_resident(number) or served.is_resident(number)
            deployment.pool.set_resident(resident)
        return list(previous.values())

    async def _mirror(self, name: str) -> None:
        """Note what is served, for a start while the shared store is down."""
        if self._shared and name not in self.mounted:
            served = self._models.get(name, self._records[name])
            try:
                await asyncio.to_thread(self.machine.data.store.catalog.copy, served)
            except OSError as error:
                log.warning("the data directory's record of model %r is outdated: %s", name, error)

    async def _close_and_sweep(self, removed: list[Deployment]) -> None:
        await _close_deleted(removed)
        await self.machine.builder.sweep()

    async def _load_defaults(self) -> None:
        await self.machine.builder.sweep()
        if self._shared:
            with suppress(OSError):
                await asyncio.to_thread(self._shared.mark_mirrored)
        # One model that fails, which its pool reports, does not hold back the others.
        await asyncio.gather(*(each.load() for each in self.defaults()), return_exceptions=True)
        self.restored.set()


def _still_loading(name: str) -> ServiceError:
    return ServiceError("not_ready", f"model {name!r} is still being prepared; try again shortly")


def _note_breaking_changes(
    model: Model, replaced: int | None, deployments: Mapping[int, Deployment]
) -> list[str]:
    """If the default version has changed, put the new one's warnings in the record."""
    if model.default_version == replaced:
        return []
    for version in model.versions.values():
        version.warnings = []
    signatures = {n: each.built.signature for n, each in deployments.items() if each.built}
    if replaced not in signatures or model.default_version not in signatures:
        return []
    warnings = breaking_changes(signatures[replaced], signatures[model.default_version], replaced)
    model.versions[model.default_version].warnings = warnings
    return warnings


async def _close_deleted(removed: list[Deployment]) -> None:
    closings = []
    for pool in (deployment.pool for deployment in removed):
        message = f"this version of model {pool.name!r} was deleted"
        closings.append(pool.close(ServiceError("version_not_found", message)))
    await asyncio.gather(*closings)
