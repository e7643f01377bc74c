"""What /openapi.json says beyond the routes' types: the key, and examples that work together."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import fastapi

from fuseline_service.api.schemas import EXAMPLE

EXAMPLE_FILE = Path(__file__).parents[1] / "viewer" / "example.onnx"

NEEDS_NO_KEY: dict[str, Any] = {"security": []}

Name = Annotated[str, fastapi.Path(openapi_examples={EXAMPLE: {"value": EXAMPLE}})]

_INTRODUCTION = f"""\
The examples use a tiny model named `{EXAMPLE}`. To make it, download
[example.onnx](viewer/example.onnx) and send it to `POST /models`, or run the example of
`POST /v2/repository/models/{{name}}/load`, which holds the file.
"""
_BEARER = {
    "type": "http",
    "scheme": "bearer",
    "description": (
        "Changes need the admin key, if the service has one. If it has an inference key,"
        " reads and inference need either."
    ),
}
# Generated clients name their types after the schemas, so these keep their released names.
_SCHEMA_NAMES = {"InferTiming": "Timing", "NearMissReport": "NearMiss"}


def complete_openapi(app: fastapi.FastAPI) -> None:
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        document = _with_released_names(generate())
        document["info"]["description"] = _INTRODUCTION
        document["components"]["securitySchemes"] = {"key": _BEARER}
        document["security"] = [{"key": []}, {}]  # a service on loopback may have no keys
        return document

    app.openapi = openapi  # type: ignore[method-assign]


def _with_released_names(document: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(document)
    for name, released in _SCHEMA_NAMES.items():
        text = re.sub(rf"\b{name}\b", released, text)
    return dict(json.loads(text))


def json_body(schema: dict[str, Any], example: object, *, required: bool) -> dict[str, Any]:
    """For a route that reads its own body. A `$ref` there would be looked up in the wrong place."""
    definitions = schema.get("$defs", {})

    def inlined(part: Any) -> Any:
        if isinstance(part, list):
            return [*map(inlined, part)]
        if not isinstance(part, dict):
            return part
        if "$ref" in part:
            return inlined(definitions[part["$ref"].rpartition("/")[2]]) | {"title": ""}
        return {key: inlined(value) for key, value in part.items() if key != "$defs"}

    content = {"application/json": {"schema": inlined(schema) | {"examples": [example]}}}
    return {"requestBody": {"required": required, "content": content}}
