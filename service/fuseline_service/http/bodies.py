"""Reading a JSON body, whatever its Content-Type says: clients send none, or curl's default."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError

from fuseline_service.errors import ServiceError, suggest
from fuseline_service.http.compression import WINDOW_BITS, inflate
from fuseline_service.inference.json_tensors import parse_json

M = TypeVar("M", bound=BaseModel)

_MAX_BYTES = 256 << 20


async def read_body(request: Request) -> bytearray:
    coding = request.headers.get("content-encoding", "identity").lower()
    if coding != "identity" and coding not in WINDOW_BITS:
        message = f"the Content-Encoding {coding[:200]!r} is not supported; use gzip or deflate"
        raise ServiceError("invalid_request", message)
    body, more = bytearray(), True
    while more and len(body) <= _MAX_BYTES:
        event = await request.receive()
        if event["type"] == "http.disconnect":
            raise ServiceError("invalid_request", "the client left before its request ended")
        body += event["body"]
        more = event["more_body"]
    if coding != "identity" and len(body) <= _MAX_BYTES:
        body = await asyncio.to_thread(inflate, body, coding, _MAX_BYTES)
    if len(body) > _MAX_BYTES:
        raise ServiceError(
            "request_too_large",
            f"the body, uncompressed, is larger than {_MAX_BYTES >> 20} MiB;"
            " send fewer rows at a time, and large models to POST /models",
        )
    return body


async def read_json(request: Request, schema: type[M]) -> M:
    given = parse_json(await read_body(request), "the body")
    if not isinstance(given, dict):
        fields = ", ".join(schema.model_fields)
        raise ServiceError("invalid_request", f"the body must be a JSON object, of: {fields}")
    try:
        return schema.model_validate(given)
    except ValidationError as error:
        raise explain(error.errors(include_input=False), list(schema.model_fields)) from None


def explain(faults: Sequence[Mapping[str, Any]], fields: Sequence[str] = ()) -> ServiceError:
    """Pydantic's findings, as a sentence."""
    sentences = []
    for fault in faults[:5]:
        steps = [str(step)[:200] for step in fault["loc"]]
        kind = "query parameter" if len(steps) > 1 and steps[0] == "query" else "field"
        name = ".".join(steps if kind == "field" else steps[1:])
        if fault["type"] == "extra_forbidden":
            hint = f"; {suggest(name, fields)}" if fields else ""
            sentences.append(f"there is no {kind} {name!r}{hint}")
        elif fault["type"] == "missing":
            sentences.append(f"the {kind} {name!r} is missing")
        else:
            sentences.append(f"the {kind} {name!r} {fault['msg'].removeprefix('Input ')}")
    return ServiceError("invalid_request", "; ".join(sentences))


def documented(content: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """OpenAPI for a route that reads its own body: a JSON schema for each media type."""
    schemas = {media_type: {"schema": schema} for media_type, schema in content.items()}
    return {"requestBody": {"content": schemas}}
