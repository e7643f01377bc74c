"""The one guard for request bodies: size, the budget of bytes in flight, pace and JSON's limits.

A body is JSON whatever its Content-Type says: clients send none, or curl's default.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError

from fuseline_service.api.budget import BINARY_WEIGHT, JSON_WEIGHT, SMALL_BYTES, Share
from fuseline_service.api.json_limits import check_json, memory_of_containers, parse_within_limits
from fuseline_service.api.pace import Pace
from fuseline_service.errors import ServiceError, suggest
from fuseline_service.http.compression import STEP_BYTES, WINDOW_BITS, inflate
from fuseline_service.processes.frames import allocate
from fuseline_service.settings import Settings

M = TypeVar("M", bound=BaseModel)


def settings_of(request: Request) -> Settings:
    settings: Settings = request.scope["state"]["settings"]
    return settings


def share_of(request: Request) -> Share:
    share: Share = request.scope["state"]["share"]
    return share


def header(request: Request, name: bytes) -> str | None:
    """`name` is in lower case. Unlike `request.headers`, this is quick when it finds nothing."""
    for key, value in request.scope["headers"]:
        if key == name:
            return str(value, "latin-1")
    return None


async def read_body(request: Request) -> bytes:
    """JSON text that is safe to parse."""
    text = bytes(await read_unchecked(request))
    check_json(text, "the body", settings_of(request))
    return text


async def read_unchecked(request: Request, json_bytes: int | None = None) -> memoryview:
    """`json_bytes` of JSON, which the caller must check, and then binary data. None is all JSON."""
    coding = (header(request, b"content-encoding") or "identity").lower()
    if coding != "identity" and coding not in WINDOW_BITS:
        message = f"the Content-Encoding {coding[:200]!r} is not supported; use gzip or deflate"
        raise ServiceError("invalid_request", message)
    declared = header(request, b"content-length")
    length = None if declared is None else int(declared)
    if length is not None and length <= SMALL_BYTES:
        # The server has buffered it by now, and a client that sends none of it holds no share.
        _check_size(length, settings_of(request).max_request_bytes)
        start, more = await _next_chunk(request)
        await share_of(request).grow_to(_weigh(length, json_bytes))
        body = await _read_on(request, start, length, json_bytes) if more else memoryview(start)
    else:
        body = await _read_on(request, b"", length, json_bytes)
    if coding != "identity":
        body = await _inflate(request, body, coding, json_bytes)
    if len(text := body[:json_bytes]) > SMALL_BYTES:
        await share_of(request).grow_to(memory_of_containers(bytes(text)))
    return body


async def paced_chunks(request: Request, *, any_speed: bool = False) -> AsyncIterator[bytes]:
    """The rest of the body, from a client that keeps up, or with `any_speed` does not stall."""
    seconds = settings_of(request).max_transfer_seconds
    pace, too_little = (
        (Pace(seconds, 1), "no more") if any_speed else (Pace(seconds), "under 1 MiB")
    )
    more = True
    while more:
        start = time.monotonic()
        try:
            async with asyncio.timeout(pace.interval):
                chunk, more = await _next_chunk(request)
        except TimeoutError:
            chunk = b""
        pace.note(len(chunk), time.monotonic() - start)
        if more and pace.too_slow:
            raise ServiceError(
                "request_timeout",
                f"{too_little} of the body came in {seconds:g} s; send it faster,"
                " or raise FUSELINE_MAX_TRANSFER_SECONDS",
            )
        if chunk:
            yield chunk


async def _read_on(
    request: Request, start: bytes, length: int | None, json_bytes: int | None
) -> memoryview:
    """A body of known length is admitted whole, and a chunked one as it comes."""
    if length is None:
        body = bytearray()
        async for chunk in paced_chunks(request):
            await _admit(request, len(body) + len(chunk), json_bytes)
            body += chunk
        return memoryview(body)
    await _admit(request, length, json_bytes)
    room, end = allocate(length), len(start)
    room[:end] = start
    async for chunk in paced_chunks(request):
        room[end : end + len(chunk)] = chunk
        end += len(chunk)
    return room[:end]


async def _inflate(
    request: Request, packed: memoryview, coding: str, json_bytes: int | None
) -> memoryview:
    body, blocks = bytearray(), inflate(packed, coding)
    while True:
        # Room for a block comes first, or each request that waits would hold one uncounted.
        await share_of(request).grow_to(_weigh(len(body), json_bytes) + STEP_BYTES)
        if not (block := await asyncio.to_thread(next, blocks, b"")):
            return memoryview(body)
        body += block
        _check_size(len(body), settings_of(request).max_request_bytes)


async def _admit(request: Request, length: int, json_bytes: int | None) -> None:
    _check_size(length, settings_of(request).max_request_bytes)
    await share_of(request).grow_to(_weigh(length, json_bytes))


def _weigh(length: int, json_bytes: int | None) -> int:
    text = length if json_bytes is None else min(json_bytes, length)
    return text * JSON_WEIGHT + (length - text) * BINARY_WEIGHT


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
    return validated(await read_object(request, schema), schema)


async def read_object(request: Request, schema: type[BaseModel]) -> dict[str, Any]:
    """`schema` is used only to list its fields in the error message."""
    given = parse_within_limits(await read_unchecked(request), "the body", settings_of(request))
    if not isinstance(given, dict):
        fields = ", ".join(schema.model_fields)
        raise ServiceError("invalid_request", f"the body must be a JSON object, of: {fields}")
    return given


def validated(given: dict[str, Any], schema: type[M]) -> M:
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
