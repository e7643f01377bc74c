"""An upload's body, streamed. httpx would hold every file open, and there may be thousands."""

import json
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from fuseline_service.cli.data_files import data_files
from fuseline_service.cli.parameters import check_files
from fuseline_service.cli.sources import Source
from fuseline_service.errors import ServiceError
from fuseline_service.store.records import check_name

_BLOCK_BYTES = 1 << 20


class _File(NamedTuple):
    path: Path
    size: int

    def blocks(self) -> Iterator[bytes]:
        left = self.size
        with self.path.open("rb") as file:
            while block := file.read(min(left, _BLOCK_BYTES)):
                left -= len(block)
                yield block
            if left or file.read(1):
                raise ServiceError("invalid_request", f"{self.path} changed while it was sent")


class UploadForm:
    """What can be checked here is checked before any of it is sent."""

    def __init__(self, source: Source, name: str, samples: list[Path]) -> None:
        check_files(*samples)
        self.name = check_name(name)
        files = source.locate()
        self._boundary = secrets.token_hex(16)
        self._pieces: list[bytes | _File] = []
        self._add("name", name.encode())
        self._add("options", json.dumps(source.options.given()).encode())
        self._add_file("model", files.model, "model.onnx")
        for location, path in data_files(files.model).items():
            self._add_file("data", path, location)
        for location, path in files.companions.items():
            self._add_file("file", path, location)
        for path in samples:
            self._add_file("sample", path, "sample")
        self._pieces.append(f"--{self._boundary}--\r\n".encode())
        self.length = sum(p.size if isinstance(p, _File) else len(p) for p in self._pieces)

    @property
    def headers(self) -> dict[str, str]:
        return {
            "Content-Type": f"multipart/form-data; boundary={self._boundary}",
            "Content-Length": str(self.length),
        }

    def stream(self, on_sent: Callable[[int, int], None]) -> Iterator[bytes]:
        sent = 0
        for piece in self._pieces:
            for block in piece.blocks() if isinstance(piece, _File) else [piece]:
                yield block
                on_sent(sent := sent + len(block), self.length)

    def _add_file(self, role: str, path: Path, filename: str) -> None:
        quoted = filename.replace("\\", "\\\\").replace('"', '\\"')
        self._add(role, _File(path, path.stat().st_size), f'; filename="{quoted}"')

    def _add(self, role: str, content: bytes | _File, extra: str = "") -> None:
        head = f'--{self._boundary}\r\nContent-Disposition: form-data; name="{role}"{extra}\r\n\r\n'
        self._pieces += [head.encode(), content, b"\r\n"]
