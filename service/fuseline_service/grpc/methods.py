"""The calls other than inference. Each takes a message, and gives its response's fields."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from fuseline_service.api.budget import Share
from fuseline_service.api.v2 import views
from fuseline_service.api.v2.loading import Loader
from fuseline_service.api.v2.requests import parse_version, unsupported_parameter
from fuseline_service.errors import ServiceError
from fuseline_service.grpc.calls import Access
from fuseline_service.grpc.tensors import value_of
from fuseline_service.models.lifecycle import Lifecycle
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.protocol.messages import Proto

Fields: TypeAlias = dict[str, Any]
Method: TypeAlias = Callable[[Proto, Share], Awaitable[Fields]]


def methods(
    registry: ModelRegistry, lifecycle: Lifecycle, loader: Loader
) -> dict[str, tuple[Access, Method]]:
    """Each method with the access that it needs, by its name in the .proto files."""

    async def server_live(request: Proto, share: Share) -> Fields:
        return {"live": True}

    async def server_ready(request: Proto, share: Share) -> Fields:
        return {"ready": _passes(registry.check_restored)}

    async def health_check(request: Proto, share: Share) -> Fields:
        return {"status": "SERVING" if _passes(registry.check_restored) else "NOT_SERVING"}

    async def server_metadata(request: Proto, share: Share) -> Fields:
        return views.server_metadata()

    async def model_ready(request: Proto, share: Share) -> Fields:
        name, version = request.name, request.version
        return {"ready": _passes(lambda: views.check_ready(registry, name, parse_version(version)))}

    async def model_metadata(request: Proto, share: Share) -> Fields:
        return await views.model_metadata(registry, request.name, parse_version(request.version))

    async def model_config(request: Proto, share: Share) -> Fields:
        version = parse_version(request.version)
        return {"config": await views.model_config(registry, request.name, version)}

    async def model_statistics(request: Proto, share: Share) -> Fields:
        return views.statistics(registry, request.name, parse_version(request.version))

    async def index(request: Proto, share: Share) -> Fields:
        _check_repository(request)
        new_folders = await loader.new_folders()
        return {"models": views.index(registry, new_folders, only_ready=request.ready)}

    async def load(request: Proto, share: Share) -> Fields:
        _check_repository(request)
        parameters = {name: value_of(given) for name, given in request.parameters.items()}
        name = request.model_name
        del request  # it holds a copy of the files, and the build may take minutes
        await loader.load(name, parameters, share)
        return {}

    async def unload(request: Proto, share: Share) -> Fields:
        _check_repository(request)
        if unknown := set(request.parameters) - {"unload_dependents"}:  # only an ensemble has any
            raise unsupported_parameter(min(unknown))
        await lifecycle.unload(request.model_name)
        return {}

    return {
        "Check": ("probe", health_check),
        "ServerLive": ("probe", server_live),
        "ServerReady": ("probe", server_ready),
        "ServerMetadata": ("read", server_metadata),
        "ModelReady": ("read", model_ready),
        "ModelMetadata": ("read", model_metadata),
        "ModelConfig": ("read", model_config),
        "ModelStatistics": ("read", model_statistics),
        "RepositoryIndex": ("read", index),
        "RepositoryModelLoad": ("change", load),
        "RepositoryModelUnload": ("change", unload),
    }


def _passes(check: Callable[[], None]) -> bool:
    try:
        check()
    except ServiceError:
        return False
    return True


def _check_repository(request: Proto) -> None:
    if request.repository_name:
        message = "there is only one repository; leave repository_name empty"
        raise ServiceError("unsupported_feature", message)
