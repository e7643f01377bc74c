"""The models as this process serves them: the store's records, each version with a deployment."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

from fuseline_service.errors import ServiceError, suggest
from fuseline_service.models.deployment import Deployment, Machine
from fuseline_service.store.records import Model

log = logging.getLogger(__name__)

T = TypeVar("T")


class Registry:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._models: dict[str, Model] = {}
        self._deployments: dict[str, dict[int, Deployment]] = {}
        self._committing = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self.restored = asyncio.Event()

    def models(self) -> list[Model]:
        return [self._models[name] for name in sorted(self._models)]

    def model(self, name: str) -> Model:
        if name not in self._models:
            hint = suggest(name, self._models) if self._models else "upload one to POST /models"
            raise ServiceError("model_not_found", f"there is no model {name[:200]!r}; {hint}")
        return self._models[name]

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
            fault = f"failed to build: {version.failure.message}"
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
        return self.servable(model, number, by_default=asked is None)

    def check_restored(self) -> None:
        if not self.restored.is_set():
            raise ServiceError("not_ready", "stored models are still loading; try again shortly")

    async def restore(self) -> None:
        """Read the store. Default versions go on loading after this returns, until `restored`."""
        models, faults = await asyncio.to_thread(self.machine.data.store.catalog.read)
        for fault in faults:
            log.error("%s", fault)
        for model in models:
            self._deployments[model.name] = fresh = {
                number: Deployment(self.machine, model.name, version.recipe)
                for number, version in model.versions.items()
            }
            for number, deployment in fresh.items():
                if model.versions[number].state == "ready":
                    await deployment.recall()
            self._follow(model)
        self.in_background(self._await_defaults())

    async def commit(
        self, name: str, change: Callable[[Model], T], newcomer: Deployment | None = None
    ) -> T:
        """Change a model's record, then what is served. `newcomer` is for a version it adds."""
        async with self._committing:
            catalog = self.machine.data.store.catalog
            model, result = await asyncio.to_thread(catalog.update, name, change)
            leavers = self._follow(model, newcomer)
        gone = ServiceError("version_not_found", f"this version of model {name!r} was deleted")
        await asyncio.gather(*(leaver.scheduler.close(gone) for leaver in leavers))
        return result

    def in_background(self, work: Coroutine[Any, Any, Any]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        """The server has given requests their time by now, so nobody waits for what still runs."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        stopping = ServiceError("not_ready", "the service is stopping")
        schedulers = [deployment.scheduler for *_, deployment in self.deployments()]
        await asyncio.gather(*(each.close(stopping, drain=False) for each in schedulers))

    def _follow(self, model: Model, newcomer: Deployment | None = None) -> list[Deployment]:
        """Serve what the record says, in one step. Returns the deployments that it drops."""
        previous = self._deployments.pop(model.name, {})
        self._models.pop(model.name, None)
        self.machine.metrics.follow(model.name, set(model.versions))
        if model.versions:
            self._models[model.name] = model
            self._deployments[model.name] = {}
        for number, version in model.versions.items():
            deployment = previous.pop(number, newcomer if number == model.last_version else None)
            deployment = deployment or Deployment(self.machine, model.name, version.recipe)
            deployment.number = number
            deployment.configure(model.settings)
            deployment.scheduler.set_resident(model.is_resident(number))
            self._deployments[model.name][number] = deployment
        return list(previous.values())

    async def _await_defaults(self) -> None:
        defaults = [d for model, n, d in self.deployments() if model.is_resident(n)]
        # One model that fails, which its scheduler reports, does not hold back the others.
        await asyncio.gather(*(each.load() for each in defaults), return_exceptions=True)
        self.restored.set()
