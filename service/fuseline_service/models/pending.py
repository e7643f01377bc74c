"""Versions that were accepted before they were built, and how each comes to be ready or failed."""

import asyncio
import logging
from contextlib import ExitStack

from fuseline_service.errors import ServiceError
from fuseline_service.metrics import Metrics
from fuseline_service.models.deployment import Deployment
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.store.records import Failure, Model

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2


class PendingBuilds:
    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self.running: set[Deployment] = set()

    def start(self, name: str, number: int) -> None:
        """Build a version in the background, unless it has been deleted."""
        if not (model := self._registry.record(name)) or number not in model.versions:
            return
        deployment, work = self._registry.deployment(model, number), ExitStack()
        if deployment.unsupported:  # a failure here would be final for a release that can build it
            return
        work.enter_context(self._registry.machine.builder.queued(model.versions[number].recipe))
        self.running.add(deployment)
        work.callback(self.running.discard, deployment)
        self._registry.in_background(self._persist(name, number, deployment, work))

    async def finish(self, name: str, number: int, deployment: Deployment) -> None:
        """Settle a version that is recorded as building."""
        failure = None
        try:
            await deployment.load()
        except ServiceError as error:
            if error.code == "store_unavailable":  # which is no verdict on the model
                raise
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
            announce(self._registry.machine.metrics, name, number, deployment)

    async def _persist(
        self, name: str, number: int, deployment: Deployment, work: ExitStack
    ) -> None:
        """Until the outcome is in the record, which a full disk or an outage may put off."""
        with work:
            while self._is_building(name, number):
                try:
                    await self.finish(name, number, deployment)
                except (ServiceError, OSError):
                    if self._is_building(name, number):
                        await asyncio.sleep(_RETRY_SECONDS)

    def _is_building(self, name: str, number: int) -> bool:
        model = self._registry.record(name)
        version = model.versions.get(number) if model else None
        return version is not None and version.state == "building"


def announce(metrics: Metrics, name: str, number: int, deployment: Deployment) -> None:
    """Log and count a new version that has become ready."""
    assert deployment.built
    counts = deployment.built.plan.counts
    metrics.built(name, number, deployment.build_seconds)
    log.log(
        logging.WARNING if counts.unexpected_fallback else logging.INFO,
        "model %r version %d is ready: %d applied, %d fallback, %d of them unexpected",
        *(name, number, counts.applied, counts.fallback, counts.unexpected_fallback),
    )
