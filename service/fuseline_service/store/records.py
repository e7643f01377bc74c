"""The JSON records in the store. Their fields are a stored format: add, but never rename."""

import hashlib
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, StringConstraints

from fuseline_planner.options import Options
from fuseline_planner.plan import Plan
from fuseline_planner.signature import Signature
from fuseline_service.errors import ServiceError

FORMAT = 1

Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


def digest_of(content: bytes | Path) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}", name):
        raise ServiceError(
            "invalid_name",
            f"{name[:200]!r} can't name a model; give a `name` of up to 128 ASCII letters, digits,"
            " '_', '.' and '-' that starts with a letter or a digit",
        )
    return name


class _Part(BaseModel):
    # Fields that a later release added survive being read and written by this one.
    model_config = ConfigDict(extra="allow")


class Record(_Part):
    format: int = FORMAT

    def encode(self) -> bytes:
        return self.model_dump_json().encode()


class Upload(Record):
    """The files of one upload. It is itself a blob, so one digest stands for all of them."""

    model: Digest
    data: dict[str, Digest] = {}
    samples: tuple[Digest, ...] = ()

    def blobs(self) -> set[str]:
        return {self.model, *self.data.values(), *self.samples}


class Recipe(_Part):
    """All that a build depends on, but for the machine."""

    upload: Digest
    options: Options
    replan: str | None = None  # random, so that a replanned version has a built model of its own


class Failure(_Part):
    code: str
    message: str


class Version(_Part):
    recipe: Recipe
    state: Literal["building", "ready", "failed"]
    activate: bool = True  # whether it may serve by default without being asked for by number
    failure: Failure | None = None


class ModelSettings(_Part):
    workers: int = 1
    max_batch_tokens: int | None = None  # None is the device's default
    max_queue: int = 256
    timeout_ms: int = 60_000


class Model(Record):
    """It stays when its last version is deleted, so that no number is given twice."""

    name: str
    last_version: int = 0
    default_version: int | None = None
    unloaded: bool = False  # it keeps its files, but has no worker and takes no request
    settings: ModelSettings = ModelSettings()
    versions: dict[int, Version] = {}

    def is_resident(self, number: int) -> bool:
        """Whether the version stays loaded while it is idle."""
        return number == self.default_version and not self.unloaded

    def number(self, asked: int | None) -> int:
        """The version that a client means: the one it names, the default, or else the newest."""
        if asked is None and self.versions:
            return self.default_version or max(self.versions)
        if asked not in self.versions:
            existing = ", ".join(map(str, sorted(self.versions))) or "none"
            raise ServiceError(
                "version_not_found",
                f"model {self.name!r} has no version {asked}; its versions are: {existing}",
            )
        return asked

    def add(self, version: Version) -> int:
        self.last_version += 1
        self.versions[self.last_version] = version
        self.settle(self.last_version, version.state)
        return self.last_version

    def settle(self, number: int, state: Literal["building", "ready", "failed"]) -> None:
        version = self.versions[number]
        version.state = state
        # A slow build does not displace a later upload that finished first.
        if state == "ready" and version.activate and number > (self.default_version or 0):
            self.default_version = number

    def remove(self, numbers: list[int]) -> None:
        self.versions = {n: kept for n, kept in self.versions.items() if n not in numbers}
        if self.default_version in numbers:
            heirs = [n for n, v in self.versions.items() if v.state == "ready" and v.activate]
            self.default_version = max(heirs, default=None)
        if not self.versions:
            self.settings, self.unloaded = ModelSettings(), False


class BuiltModel(Record):
    plan: Plan
    signature: Signature
    files: dict[str, Digest]
