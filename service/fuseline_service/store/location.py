"""Where `--store` points: a prefix of a bucket, or a folder."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import unquote

from fuseline_service.errors import ServiceError
from fuseline_service.store.folder import Folder
from fuseline_service.store.objects import Objects
from fuseline_service.store.records import digest_of


@dataclass(frozen=True)
class Location:
    name: str
    endpoint: str | None = None  # None for a folder, and empty for Amazon's own

    @classmethod
    def parse(cls, text: str, data_dir: Path) -> Self:
        if re.fullmatch(r"s3://[A-Za-z0-9][\w.-]*(/[^/?#]+)*/?", text):
            from fuseline_service.store.bucket import endpoint

            return cls(text.rstrip("/"), endpoint())
        path = unquote(text.removeprefix("file://")) if text.startswith("file:///") else text
        if re.match(r"\w+:/", path):
            raise _invalid("it takes s3://bucket/prefix or a folder")
        folder = Path(path).expanduser().resolve()
        if folder == data_dir.resolve():
            raise _invalid("each replica needs a --data-dir of its own, apart from the store")
        return cls(str(folder))

    @property
    def key(self) -> str:
        """Tells one store's mirror from another's."""
        return digest_of(repr((self.name, self.endpoint)).encode())[:16]

    def open(self, writer: str) -> Objects:
        if self.endpoint is None:
            return Folder(Path(self.name), writer)
        from fuseline_service.store.bucket import ObjectBucket

        return ObjectBucket(self.name)


def _invalid(reason: str) -> ServiceError:
    return ServiceError("invalid_setting", f"--store can't be used: {reason}")
