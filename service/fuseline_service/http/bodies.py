"""Reading a JSON body, whatever its Content-Type says: clients send none, or curl's default."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError

from fuseline_service.api.json_limits import parse_within_limits
from fuseline_service.errors import ServiceError, suggest
from fuseline_service.http.compression import WINDOW_BITS, inflate
from fuseline_service.processes.frames import allocate
from fuseline_service.settings import Settings

M = TypeVar("M", bound=BaseModel)


def settings_of(request: Request) -> Settings:
    settings: Settings = request.scope["state"]["settings"]
    return settings


def header(request: Request, name: bytes) -> str | None:
    """`name` is in lower case. Unlike `request.headers`, this is quick when it finds nothing."""
    for key, value in request.scope["headers"]:
        if key == name:
            return str(value, "latin-1")
    return None


async def read_body(request: Request) -> memoryview:
    coding = (header(request, b"content-encoding") or "identity").lower()
    if coding != "identity" and coding not in WINDOW_BITS:
        message = f"the Content-Encoding {coding[:200]!r} is not supported; use gzip or deflate"
        raise ServiceError("invalid_request", message)
    limit, length = settings_of(request).max_request_bytes, header(request, b"content-length")
    _check_size(room := limit if length is None else int(length), limit)
    chunk, more = await _next_chunk(request)
    _check_size(len(chunk), limit)
    body = await _read_on(request, chunk, room) if more else memoryview(chunk)
    if coding != "identity":
        body = memoryview(await asyncio.to_thread(inflate, body, coding, limit))
        _check_size(len(body), limit)
    return body


async def _read_on(request: Request, start: bytes, length: int) -> memoryview:
    """The room is never moved or grown, and the part that is not filled takes no memory."""
    room, end, more = allocate(length), len(start), True
    room[:end] = start
    while more:
        chunk, more = await _next_chunk(request)
        _check_size(end := end + len(chunk), length)
        room[end - len(chunk) : end] = chunk
    return room[:end]


async def _next_chunk(request: Request) -> tuple[bytes, bool]:
    event = await request.receive()
    if event["type"] == "http.disconnect":
        raise ServiceError("invalid_request", "the client left before its request ended")
    return event["body"], event["more_body"]


def _check_size(length: int, limit: int) -> None:
    if length > limit:
        raise ServiceError(
            "request_too_large",
            f"the body, uncompressed, is larger than {limit:,} bytes; send fewer rows at a time,"
            " and large models to POST /models, or raise FUSELINE_MAX_REQUEST_BYTES",
        )


async def read_json(request: Request, schema: type[M]) -> M:
    given = parse_within_limits(await read_body(request), "the body", settings_of(request))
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
