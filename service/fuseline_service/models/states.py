"""A version's state on this replica, which may be worse than its record says."""

from typing import Literal, TypeAlias

from fuseline_service.models.deployment import Deployment
from fuseline_service.store.records import Model

VersionState: TypeAlias = Literal["building", "ready", "failed", "unloaded"]


def state_of(model: Model, number: int, deployment: Deployment) -> tuple[VersionState, str | None]:
    """Returns the state, and the reason if the version has failed."""
    version = model.versions[number]
    if (model.unloaded or version.excluded) and version.state == "ready":
        return "unloaded", None
    if version.failure:
        return version.state, version.failure.message
    if deployment.unsupported:
        return "failed", str(deployment.unsupported)
    if version.state != "ready":
        return version.state, None
    if failure := deployment.pool.failure:
        return "failed", str(failure)
    if number == model.default_version and not deployment.built:
        return "building", None  # again, since the cache has nothing for this machine
    return "ready", None
