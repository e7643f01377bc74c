"""Receiving an upload: streamed to disk and hashed on the way, in constant memory."""

import asyncio
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath

from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from fuseline_service.errors import ServiceError, suggest
from fuseline_service.store.records import Upload

_PARTS = ("model", "data", "name", "options", "sample")
_MAX_TEXT_BYTES = 1 << 16
_BLOCK_BYTES = 1 << 20  # handed to a thread at once, so that the event loop never waits for disk


@dataclass
class _Part:
    """Its path is of our making; the client's file name is only ever a key."""

    role: str
    filename: str | None
    path: Path
    hasher: "hashlib._Hash" = field(default_factory=hashlib.sha256)

    def append(self, block: bytes | memoryview) -> None:
        self.hasher.update(block)
        with self.path.open("ab") as file:
            file.write(block)

    @property
    def digest(self) -> str:
        return self.hasher.hexdigest()


@dataclass(frozen=True)
class Received:
    upload: Upload
    files: dict[str, Path]  # by digest
    name: str | None
    stem: str | None
    options: bytes | None


async def receive_upload(request: Request, folder: Path) -> Received:
    media_type, parameters = parse_options_header(request.headers.get("content-type"))
    if media_type != b"multipart/form-data":
        model = _Part("model", None, folder / "0")
        await _stream(request, model.append)
        return _assemble([model])
    try:
        form = _Form(folder)
        await _stream(request, form.parser(parameters.get(b"boundary")).write)
    except FormParserError as error:
        raise _invalid(f"the multipart body is malformed: {error}") from None
    if not form.complete:
        raise _invalid("the multipart body ends before its closing boundary; send it again")
    return _assemble(form.parts)


def receive_files(model: bytes, data: Mapping[str, bytes], folder: Path) -> Received:
    """An upload that is in memory already. `data` is by file name."""
    parts: list[_Part] = []
    for filename, content in [(None, model), *data.items()]:
        role = "model" if filename is None else "data"
        parts.append(_Part(role, filename, folder / str(len(parts))))
        parts[-1].append(content)
    return _assemble(parts)


async def _stream(request: Request, write: Callable[[bytes], object]) -> None:
    block = bytearray()
    async for chunk in request.stream():
        block += chunk
        if len(block) >= _BLOCK_BYTES:
            await asyncio.to_thread(write, bytes(block))
            block.clear()
    await asyncio.to_thread(write, bytes(block))


class _Form:
    def __init__(self, folder: Path) -> None:
        self.parts: list[_Part] = []
        self.complete = False
        self._folder = folder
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
        if role not in _PARTS:
            raise _invalid(f"an upload has no part {role[:200]!r}; {suggest(role, _PARTS)}")
        filename = given[b"filename"].decode(errors="replace") if b"filename" in given else None
        self.parts.append(_Part(role, filename, self._folder / str(len(self.parts))))
        self.parts[-1].path.touch()

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        self.parts[-1].append(memoryview(data)[start:end])

    def _on_end(self) -> None:
        self.complete = True


def _assemble(parts: list[_Part]) -> Received:
    def single(role: str) -> _Part | None:
        found = [part for part in parts if part.role == role]
        if len(found) > 1:
            raise _invalid(f"the upload has {len(found)} {role!r} parts, and may have one")
        return found[0] if found else None

    def text(role: str) -> bytes | None:
        if (part := single(role)) and part.path.stat().st_size > _MAX_TEXT_BYTES:
            raise _invalid(f"the {role!r} part is longer than {_MAX_TEXT_BYTES} bytes")
        return part.path.read_bytes() if part else None

    if (model := single("model")) is None:
        raise _invalid("the upload has no 'model' part; with curl, add -F model=@model.onnx")
    upload = Upload(
        model=model.digest,
        data=_locate([part for part in parts if part.role == "data"]),
        samples=tuple(part.digest for part in parts if part.role == "sample"),
    )
    name = text("name")
    return Received(
        upload,
        files={p.digest: p.path for p in parts if p.role in ("model", "data", "sample")},
        name=name.decode("utf-8-sig", errors="replace").strip() if name else None,
        stem=PureWindowsPath(model.filename).stem if model.filename else None,
        options=text("options"),
    )


def _locate(parts: list[_Part]) -> dict[str, str]:
    """Digests by location, sorted so that the order of the parts does not matter."""
    data: dict[str, str] = {}
    for part in parts:
        location = _location(part.filename)
        if data.setdefault(location, part.digest) != part.digest:
            raise _invalid(f"two different data files are both called {location!r}")
    for location in data:
        for folder in map(str, PurePosixPath(location).parents):
            if folder in data:
                raise _invalid(f"{folder!r} can't be both a data file and a folder of one")
    return dict(sorted(data.items()))


def _location(filename: str | None) -> str:
    if not filename:
        raise _invalid("a 'data' part needs the file name that the model uses; with curl, use @")
    path = PurePosixPath(filename)
    inside = path.parts and not path.is_absolute() and ".." not in path.parts
    if not inside or "\\" in filename or "\0" in filename:
        raise _invalid(
            f"the data file's name {filename[:200]!r} must be a relative path inside the model's"
            " folder, with '/' between its parts and no '..'"
        )
    if len(filename.encode()) > 1024 or any(len(step.encode()) > 255 for step in path.parts):
        raise _invalid(f"the data file's name {filename[:200]!r} is too long")
    return str(path)


def _invalid(message: str) -> ServiceError:
    return ServiceError("invalid_request", message)
