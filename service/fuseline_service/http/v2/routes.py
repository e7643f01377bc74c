"""The routes under /v2. tritonclient takes no status but 200 as success."""

import base64
from typing import Any, TypeVar

import msgspec
from fastapi import APIRouter, Request, Response

from fuseline_service.api.schemas import EXAMPLE, EXAMPLE_ROW
from fuseline_service.api.v2 import views
from fuseline_service.api.v2.loading import Loader
from fuseline_service.api.v2.requests import NO_LOG_SETTINGS, NO_SHARED_MEMORY, NO_TRACE_SETTINGS
from fuseline_service.errors import ServiceError
from fuseline_service.http.bodies import read_body, share_of
from fuseline_service.http.express import Handler
from fuseline_service.http.openapi import (
    EXAMPLE_FILE,
    NEEDS_NO_KEY,
    Name,
    json_body,
)
from fuseline_service.http.v2 import schemas
from fuseline_service.http.v2.infer_route import MODEL_PATHS, version_in
from fuseline_service.http.v2.requests import Header
from fuseline_service.models.lifecycle import Lifecycle
from fuseline_service.models.registry import ModelRegistry

S = TypeVar("S")

_REFUSED = {
    "/v2/systemsharedmemory/{rest:path}": NO_SHARED_MEMORY,
    "/v2/cudasharedmemory/{rest:path}": NO_SHARED_MEMORY,
    "/v2/trace/setting": NO_TRACE_SETTINGS,
    "/v2/models/{name}/trace/setting": NO_TRACE_SETTINGS,
    "/v2/logging": NO_LOG_SETTINGS,
}

_INFER = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": EXAMPLE_ROW}]}
_WITH_BINARY_TENSORS = {
    "description": "Any binary tensors follow Inference-Header-Content-Length bytes of JSON.",
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
}


class _Index(msgspec.Struct, forbid_unknown_fields=True):
    ready: bool = False


class _Load(msgspec.Struct, forbid_unknown_fields=True):
    parameters: dict[str, Any] = {}


class _UnloadParameters(msgspec.Struct, forbid_unknown_fields=True):
    unload_dependents: bool = False  # only an ensemble has any


class _Unload(msgspec.Struct, forbid_unknown_fields=True):
    parameters: _UnloadParameters | None = None


def v2_routes(
    registry: ModelRegistry, lifecycle: Lifecycle, loader: Loader, infer: Handler
) -> APIRouter:
    router = APIRouter(tags=["Open Inference Protocol"])
    _add_server_routes(router, registry)
    _add_model_routes(router, registry, infer)
    _add_repository_routes(router, registry, lifecycle, loader)
    for path, reason in _REFUSED.items():
        router.add_api_route(
            path, _refusal(reason), methods=["GET", "POST"], include_in_schema=False
        )
    return router


def _add_server_routes(router: APIRouter, registry: ModelRegistry) -> None:
    @router.get("/v2", **_gives(schemas.ServerMetadata))
    async def server_metadata() -> dict[str, Any]:
        """The server's name, version and extensions."""
        return views.server_metadata()

    @router.get("/v2/health/live", openapi_extra=NEEDS_NO_KEY, **_gives(schemas.ServerLive))
    async def server_live() -> dict[str, bool]:
        """Whether the process answers."""
        return {"live": True}

    @router.get("/v2/health/ready", openapi_extra=NEEDS_NO_KEY, **_gives(schemas.ServerReady))
    async def server_ready() -> dict[str, bool]:
        """Whether the models have been loaded."""
        registry.check_restored()
        return {"ready": True}

    # Before /v2/models/{name}, which would match it.
    @router.get("/v2/models/stats", **_gives(schemas.ModelStatistics))
    async def all_statistics() -> dict[str, Any]:
        """Counts and times, for each version of each model."""
        return views.statistics(registry, None, None)


def _add_model_routes(router: APIRouter, registry: ModelRegistry, infer: Handler) -> None:
    async def model_metadata(name: Name, request: Request) -> dict[str, Any]:
        """The model's versions, inputs and outputs."""
        return await views.model_metadata(registry, name, version_in(request))

    async def model_config(name: Name, request: Request) -> dict[str, Any]:
        """The model's configuration, in the form of Triton Inference Server."""
        return await views.model_config(registry, name, version_in(request))

    async def model_ready(name: Name, request: Request) -> dict[str, Any]:
        """Whether the model takes requests."""
        views.check_ready(registry, name, version_in(request))
        return {"name": name, "ready": True}

    async def model_statistics(name: Name, request: Request) -> dict[str, Any]:
        """Counts and times, for one version or for each."""
        return views.statistics(registry, name, version_in(request))

    def in_path(**examples: str) -> dict[str, Any]:
        """OpenAPI for the parameters that a handler reads by itself."""
        form = {"in": "path", "required": True, "schema": {"type": "string"}}
        return {
            "parameters": [
                {"name": name, "examples": {value: {"value": value}}, **form}
                for name, value in examples.items()
            ]
        }

    reads = (
        ("", model_metadata, schemas.ModelMetadata),
        ("/config", model_config, schemas.ModelConfig),
        ("/ready", model_ready, schemas.ModelReady),
        ("/stats", model_statistics, schemas.ModelStatistics),
    )
    for path, more in zip(MODEL_PATHS, ({}, {"version": "1"}), strict=True):
        for tail, handler, answer in reads:
            router.get(path + tail, openapi_extra=in_path(**more), **_gives(answer))(handler)
        router.post(
            f"{path}/infer",
            openapi_extra=in_path(name=EXAMPLE, **more) | _takes(Header, _INFER, required=True),
            response_model=schemas.ModelInferResponse,
            responses={200: _WITH_BINARY_TENSORS},
        )(infer)


def _add_repository_routes(
    router: APIRouter, registry: ModelRegistry, lifecycle: Lifecycle, loader: Loader
) -> None:
    @router.post(
        "/v2/repository/index",
        openapi_extra=_takes(_Index, {"ready": True}),
        **_gives(list[schemas.IndexEntry]),
    )
    async def index(request: Request) -> list[dict[str, str]]:
        """Each version of each model, with its state."""
        asked = await _read(request, _Index)
        return views.index(registry, await loader.new_folders(), only_ready=asked.ready)

    upload = {"file:1/model.onnx": base64.b64encode(EXAMPLE_FILE.read_bytes()).decode()}

    @router.post(
        "/v2/repository/models/{name}/load",
        openapi_extra=_takes(_Load, {"parameters": upload}),
        response_class=Response,
    )
    async def load_model(name: Name, request: Request) -> Response:
        """Upload a model's files, read its folder again, or serve a stored model again."""
        parameters = (await _read(request, _Load)).parameters
        await loader.load(name, parameters, share_of(request))
        return Response()

    @router.post(
        "/v2/repository/models/{name}/unload",
        openapi_extra=_takes(_Unload, {}),
        response_class=Response,
    )
    async def unload_model(name: Name, request: Request) -> Response:
        """Stop serving a model, and keep its files."""
        await _read(request, _Unload)
        await lifecycle.unload(name)
        return Response()


def _takes(form: type, example: object, *, required: bool = False) -> dict[str, Any]:
    return json_body(msgspec.json.schema(form), example, required=required)


def _gives(form: object) -> dict[str, Any]:
    return {"response_model": form, "response_model_exclude_unset": True}


async def _read(request: Request, form: type[S]) -> S:
    try:
        return msgspec.json.decode(await read_body(request) or b"{}", type=form)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        message = f"the request is malformed: {str(error)[:300]}"
        raise ServiceError("invalid_request", message) from None


def _refusal(reason: str) -> Handler:
    async def refuse(request: Request) -> Response:
        raise ServiceError("unsupported_feature", reason)

    return refuse
