"""The routes under /models."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from fuseline_planner.contract.options import Options
from fuseline_planner.contract.plan import Plan
from fuseline_service.api import schemas
from fuseline_service.api.schemas import EXAMPLE
from fuseline_service.api.views import describe
from fuseline_service.errors import ServiceError
from fuseline_service.http.bodies import read_body, read_json
from fuseline_service.http.intake import receive_upload
from fuseline_service.http.openapi import Name, json_body
from fuseline_service.models.lifecycle import Lifecycle, PublishedVersion, Rollout
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.store.records import check_name
from fuseline_service.tensors.json_codec import parse_json

_FILE = {"type": "string", "format": "binary"}
_FILES = {"type": "array", "items": _FILE}
_FORM = {
    "type": "object",
    "required": ["model"],
    "additionalProperties": False,
    "properties": {
        "model": _FILE | {"description": "The ONNX file, such as /viewer/example.onnx."},
        "data": _FILES | {"description": "Its data files, under the names that it uses."},
        "file": _FILES | {"description": "Files such as tokenizer.json, named by their paths."},
        "sample": _FILES | {"description": "Inputs to verify with, as .npz or JSON."},
        "name": {"type": "string", "examples": [EXAMPLE]},
        "options": {
            "type": "string",
            "description": "Plan options, as JSON.",
            "examples": ['{"tuning": "off"}'],
        },
    },
}
_UPLOAD_BODY = {
    "requestBody": {
        "required": True,
        "content": {
            "multipart/form-data": {"schema": _FORM},
            "application/octet-stream": {"schema": _FILE},
        },
    }
}
_PUBLISHES: dict[str, Any] = {
    "status_code": 201,
    "response_model_exclude_defaults": True,
    "responses": {
        200: {"model": schemas.ModelView, "description": "The current version is identical"},
        202: {"model": schemas.ModelView, "description": "With wait=false: still building"},
    },
}

VersionParameter = Annotated[schemas.VersionQuery, Query()]


def model_routes(registry: ModelRegistry, lifecycle: Lifecycle) -> APIRouter:
    router = APIRouter(prefix="/models", tags=["models"])

    def published(
        name: str, outcome: PublishedVersion, wait: bool, response: Response
    ) -> schemas.ModelView:
        view = describe(registry, name, outcome.number)
        if not wait and (outcome.new or view.state == "building"):
            response.status_code = 202
        elif not outcome.new:
            response.status_code = 200
        if outcome.already_planned:
            view.plan_cached = True
        return view

    @router.post("", openapi_extra=_UPLOAD_BODY, **_PUBLISHES)
    async def upload(
        request: Request, response: Response, query: Annotated[schemas.UploadQuery, Query()]
    ) -> schemas.ModelView:
        """Upload a model, plan it and serve it."""
        await lifecycle.catch_up()  # so that an outage refuses the upload before its body is read
        async with registry.machine.data.scratch() as folder:
            got = await receive_upload(request, folder)
            name = _either("name", got.name, query.name) or got.stem
            if name is None:
                raise ServiceError("invalid_name", "the model needs a name; add ?name=NAME")
            options = _options(_either("options", got.options, query.options)) or Options.parse({})
            rollout = Rollout(query.wait, query.activate)
            outcome = await lifecycle.upload(
                check_name(name), got.upload, got.files, options, rollout
            )
            return published(name, outcome, query.wait, response)

    @router.get("", response_model_exclude_defaults=True)
    async def list_models() -> schemas.ModelList:
        """Every model, by its default version."""
        return schemas.ModelList(models=[describe(registry, m.name) for m in registry.models()])

    @router.get("/{name}", response_model_exclude_defaults=True)
    async def get_model(name: Name, query: VersionParameter) -> schemas.ModelView:
        """A version's state, inputs, outputs and counts."""
        return describe(registry, name, query.version)

    @router.get("/{name}/plan")
    async def get_plan(name: Name, query: VersionParameter) -> Plan:
        """What became of each part of the model, and why."""
        model = registry.model(name)
        deployment = registry.servable(model, model.number(query.version))
        return (deployment.built or await deployment.load()).plan

    @router.patch(
        "/{name}",
        response_model_exclude_defaults=True,
        openapi_extra=json_body(
            schemas.Patch.model_json_schema(), {"max_queue": 64}, required=True
        ),
    )
    async def configure(name: Name, request: Request) -> schemas.ModelView:
        """Change settings, with no new plan."""
        patch = await read_json(request, schemas.Patch)
        settings = patch.model_dump(exclude={"default_version"}, exclude_none=True)
        if "max_batch_tokens" in patch.model_fields_set:  # null restores the device's default
            settings["max_batch_tokens"] = patch.max_batch_tokens
        await lifecycle.configure(name, patch.default_version, settings)
        return describe(registry, name)

    @router.post(
        "/{name}/replan",
        openapi_extra=json_body(Options.model_json_schema(), {"tuning": "off"}, required=False),
        **_PUBLISHES,
    )
    async def replan(
        name: Name,
        request: Request,
        response: Response,
        query: Annotated[schemas.ReplanQuery, Query()],
    ) -> schemas.ModelView:
        """Make a new version from the stored files, bypassing the plan cache."""
        options = _options(bytes(await read_body(request)))
        rollout = Rollout(query.wait, query.activate)
        outcome = await lifecycle.replan(name, query.version, options, rollout)
        return published(name, outcome, query.wait, response)

    @router.delete("/{name}", status_code=204)
    async def delete(name: Name, query: Annotated[schemas.DeleteQuery, Query()]) -> None:
        """Delete every version, or one."""
        await lifecycle.delete(name, query.version)

    return router


def _either(role: str, part: Any, parameter: str | None) -> Any:
    if part is not None and parameter is not None and part != parameter:
        raise ServiceError("invalid_request", f"give {role!r} as a part or in the query, not both")
    return parameter if part is None else part


def _options(text: str | bytes | None) -> Options | None:
    if text is None or not text.strip():
        return None
    given = parse_json(text.encode() if isinstance(text, str) else text, "`options`")
    if isinstance(given, dict) and given.keys() == {"options"}:
        given = given["options"]
    if not isinstance(given, dict):
        raise ServiceError("invalid_options", 'options are a JSON object, as {"tuning": "off"}')
    return Options.parse(given)
