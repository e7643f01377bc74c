"""The files of an upload: written to disk and hashed as they arrive, within the limits."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath

from fuseline_service.errors import ServiceError, suggest
from fuseline_service.settings import Settings
from fuseline_service.store.records import UploadManifest

_PARTS = ("model", "data", "file", "name", "options", "sample")
_FILES = ("model", "data", "file", "sample")
_REPEATABLE = ("data", "file", "sample")
_NOUNS = {"data": "data file", "file": "companion file"}
_MAX_FOLDERS = 32  # above one data file
_MAX_TEXT_BYTES = 1 << 16


@dataclass
class UploadPart:
    """The service chooses `path`. The client's file name is never used as a path on disk."""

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
class ReceivedUpload:
    upload: UploadManifest
    files: dict[str, Path]  # by digest
    name: str | None
    stem: str | None
    options: bytes | None


def receive_files(
    files: Iterable[tuple[str | None, bytes]], folder: Path, settings: Settings
) -> ReceivedUpload:
    """An upload that is in memory already: each data file with its name, the model with None."""
    parts, size = UploadParts(folder, settings), 0
    for filename, content in files:
        check_upload_size(size := size + len(content), settings)
        parts.begin("model" if filename is None else "data", filename).append(content)
    return assemble(parts.all)


def check_upload_size(size: int, settings: Settings) -> None:
    if size > settings.max_upload_bytes:
        raise ServiceError(
            "upload_too_large",
            f"the upload is larger than {settings.max_upload_bytes:,} bytes;"
            " send a smaller model, or raise FUSELINE_MAX_UPLOAD_BYTES",
        )


class UploadParts:
    """Refuses a part that is over a limit when it begins, before any of it is written."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.all: list[UploadPart] = []
        self._counts: Counter[str] = Counter()
        self._folder = folder
        self._max_files = settings.max_upload_files

    def begin(self, role: str, filename: str | None) -> UploadPart:
        if role not in _PARTS:
            raise _invalid(f"an upload has no part {role[:200]!r}; {suggest(role, _PARTS)}")
        self._counts[role] += 1
        if self._counts[role] > 1 and role not in _REPEATABLE:
            raise _invalid(f"the upload has 2 {role!r} parts, and may have one")
        if sum(self._counts[kind] for kind in _FILES) > self._max_files:
            raise ServiceError(
                "upload_too_large",
                f"the upload has more than {self._max_files:,} files; save the weights in one"
                " data file, or raise FUSELINE_MAX_UPLOAD_FILES",
            )
        self.all.append(part := UploadPart(role, filename, self._folder / str(len(self.all))))
        part.path.touch()
        return part


def assemble(parts: list[UploadPart]) -> ReceivedUpload:
    def single(role: str) -> UploadPart | None:
        return next((part for part in parts if part.role == role), None)

    def text(role: str) -> bytes | None:
        if (part := single(role)) and part.path.stat().st_size > _MAX_TEXT_BYTES:
            raise _invalid(f"the {role!r} part is longer than {_MAX_TEXT_BYTES} bytes")
        return part.path.read_bytes() if part else None

    if (model := single("model")) is None:
        raise _invalid("the upload has no 'model' part; with curl, add -F model=@model.onnx")
    upload = UploadManifest(
        model=model.digest,
        data=_locate(parts, "data"),
        files=_locate(parts, "file"),
        samples=tuple(part.digest for part in parts if part.role == "sample"),
    )
    name = text("name")
    return ReceivedUpload(
        upload,
        files={p.digest: p.path for p in parts if p.role in _FILES},
        name=name.decode("utf-8-sig", errors="replace").strip() if name else None,
        stem=PureWindowsPath(model.filename).stem if model.filename else None,
        options=text("options"),
    )


def _locate(parts: list[UploadPart], role: str) -> dict[str, str]:
    """Digests by location, sorted so that the order of the parts does not matter."""
    data: dict[str, str] = {}
    noun = _NOUNS[role]
    for part in (part for part in parts if part.role == role):
        location = _location(part.filename, role)
        if data.setdefault(location, part.digest) != part.digest:
            raise _invalid(f"two different {noun}s are both called {location!r}")
    for location in data:
        for folder in map(str, PurePosixPath(location).parents):
            if folder in data:
                raise _invalid(f"{folder!r} can't be both a {noun} and a folder of one")
    return dict(sorted(data.items()))


def _location(filename: str | None, role: str) -> str:
    if not filename:
        known_by = "the file name that the model uses" if role == "data" else "a file name"
        raise _invalid(f"a {role!r} part needs {known_by}; with curl, use @")
    noun = _NOUNS[role]
    path = PurePosixPath(filename)
    inside = path.parts and not path.is_absolute() and ".." not in path.parts
    if not inside or "\\" in filename or "\0" in filename:
        raise _invalid(
            f"the {noun}'s name {filename[:200]!r} must be a relative path inside the model's"
            " folder, with '/' between its parts and no '..'"
        )
    if len(filename.encode()) > 1024 or any(len(step.encode()) > 255 for step in path.parts):
        raise _invalid(f"the {noun}'s name {filename[:200]!r} is too long")
    if len(path.parts) > _MAX_FOLDERS + 1:
        raise _invalid(f"the {noun} {filename[:200]!r} is more than {_MAX_FOLDERS} folders deep")
    return str(path)


def _invalid(message: str) -> ServiceError:
    return ServiceError("invalid_request", message)
