"""Reading an upload from a request's body, multipart or raw, in constant memory."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from fuseline_service.api.uploads import ReceivedUpload, UploadParts, assemble, check_upload_size
from fuseline_service.errors import ServiceError
from fuseline_service.http.bodies import paced_chunks, settings_of
from fuseline_service.settings import Settings


async def receive_upload(request: Request, folder: Path) -> ReceivedUpload:
    settings = settings_of(request)
    check_upload_size(int(request.headers.get("content-length", 0)), settings)
    media_type, parameters = parse_options_header(request.headers.get("content-type"))
    parts = UploadParts(folder, settings)
    if media_type.lower() != b"multipart/form-data":
        await _stream(request, parts.begin("model", None).append, settings)
        return await asyncio.to_thread(assemble, parts.all)
    try:
        form = _MultipartReader(parts)
        await _stream(request, form.parser(parameters.get(b"boundary")).write, settings)
    except FormParserError as error:
        raise _invalid(f"the multipart body is malformed: {error}") from None
    if not form.complete:
        raise _invalid("the multipart body ends before its closing boundary; send it again")
    return await asyncio.to_thread(assemble, parts.all)


async def _stream(request: Request, write: Callable[[bytes], object], settings: Settings) -> None:
    """Holding only one chunk, an upload needs no share of the budget, and so may be slow."""
    size = 0
    async for chunk in paced_chunks(request, any_speed=True):
        check_upload_size(size := size + len(chunk), settings)
        await asyncio.to_thread(write, chunk)
    await asyncio.to_thread(write, b"")  # an empty body is a file too


class _MultipartReader:
    def __init__(self, parts: UploadParts) -> None:
        self.complete = False
        self._parts = parts
        self._header, self._value, self._disposition = b"", b"", b""

    def parser(self, boundary: bytes | None) -> MultipartParser:
        if not boundary:
            raise _invalid("the Content-Type has no boundary; let your client set that header")
        return MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header,
                "on_header_value": self._on_value,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._on_part,
                "on_part_data": self._on_data,
                "on_end": self._on_end,
            },
        )

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = self._value
        self._header = self._value = b""

    def _on_part(self) -> None:
        _, given = parse_options_header(self._disposition)
        self._disposition = b""
        role = given.get(b"name", b"").decode(errors="replace")
        filename = given[b"filename"].decode(errors="replace") if b"filename" in given else None
        self._parts.begin(role, filename)

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        self._parts.all[-1].append(memoryview(data)[start:end])

    def _on_end(self) -> None:
        self.complete = True


def _invalid(message: str) -> ServiceError:
    return ServiceError("invalid_request", message)
