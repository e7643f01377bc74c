"""The JSON records in the store. Their fields are a stored format: add, but never rename."""

import hashlib
import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, StringConstraints

from fuseline_planner.contract.errors import InvalidOptions
from fuseline_planner.contract.options import Options
from fuseline_planner.contract.plan import Plan
from fuseline_planner.contract.signature import Signature
from fuseline_planner.contract.stable_json import stable_json
from fuseline_service.errors import ServiceError

FORMAT = 1
MAX_WORKERS = 64  # of one version; each is a process, with its own copy of the weights

Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Deposit = Annotated[str, StringConstraints(pattern=r"^[0-9a-f-]+$")]


def digest_of(content: bytes | Path) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def name_digest(name: str) -> str:
    """What stands for a model in keys: names are no paths, and some file systems ignore case."""
    return digest_of(name.encode())


def check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}", name):
        raise ServiceError(
            "invalid_name",
            f"{name[:200]!r} can't name a model; give a `name` of up to 128 ASCII letters, digits,"
            " '_', '.' and '-' that starts with a letter or a digit",
        )
    return name


class _Extensible(BaseModel):
    # Fields that a later release added survive being read and written by this one.
    model_config = ConfigDict(extra="allow")


class StoredRecord(_Extensible):
    format: int = FORMAT

    def encode(self) -> bytes:
        return self.model_dump_json().encode()


class UploadManifest(StoredRecord):
    """The files of one upload. It is itself a blob, so one digest stands for all of them."""

    model: Digest
    data: dict[str, Digest] = {}
    samples: tuple[Digest, ...] = ()
    files: dict[str, Digest] = {}  # its companions, by their paths in the exporter's folder

    def encode(self) -> bytes:
        """Adding a field to this class does not change the digest of uploads that don't use it."""
        return stable_json(self, ("format", "model", "data", "samples")).encode()

    def digest(self) -> str:
        return digest_of(self.encode())

    def blobs(self) -> set[str]:
        return {self.model, *self.data.values(), *self.samples, *self.files.values()}


class BuildRecipe(_Extensible):
    """Everything that a build depends on, except the machine."""

    upload: Digest
    options: dict[str, Any]  # as they were given, perhaps to a later release that knows more
    replan: str | None = None  # random, so that a replanned version has a built model of its own

    def parsed_options(self) -> Options:
        try:
            return Options.parse(self.options)
        except InvalidOptions as error:
            fault = str(error).removeprefix("invalid options: ")
            raise ServiceError(
                "invalid_options",
                f"the version was stored with an option that this release doesn't know ({fault});"
                " run the release that stored it, or replan it with other options",
            ) from None

    def key(self) -> str:
        """Equal for recipes that build the same, whether or not they spell out a default."""
        try:
            options = json.loads(self.parsed_options().canonical())
        except ServiceError:
            options = self.options
        return self.model_copy(update={"options": options}).model_dump_json()


class Failure(_Extensible):
    code: str
    message: str


class TritonConfig(_Extensible):
    """A version's config.pbtxt, or the `config` that it was loaded with."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    fields: dict[str, Any]
    files: dict[str, bytes] = {}  # labels and warm-up data, by their paths in the model's folder
    cards: list[int] = []  # the card of each worker, where `instance_group` is given


class Version(_Extensible):
    recipe: BuildRecipe
    state: Literal["building", "ready", "failed"]
    activate: bool = True  # whether it may serve by default without being asked for by number
    failure: Failure | None = None
    deposit: Deposit | None = None  # where a shared store has its files
    heartbeat: int = 0  # rises while a replica is building it
    warnings: list[str] = []  # while it is the default: how it breaks the last default's callers
    config: TritonConfig | None = None
    excluded: bool = False  # by a config's version_policy, so it takes no request


class ModelSettings(_Extensible):
    workers: int = 1
    max_batch_tokens: int | None = None  # None is the device's default
    max_queue: int = 256
    timeout_ms: int = 60_000


class Model(StoredRecord):
    """A model's record. It outlives its last version, so that no version number is reused."""

    name: str
    revision: int = 0  # rises with each write, so that no two states of a record look alike
    last_version: int = 0
    default_version: int | None = None
    unloaded: bool = False  # it keeps its files, but has no worker and takes no request
    settings: ModelSettings = ModelSettings()
    versions: dict[int, Version] = {}
    claims: dict[Deposit, int] = {}  # deposits that are being written, and since when (Unix time)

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

    def holding(self, deposit: str | None) -> int | None:
        """The version that has this deposit. A write whose answer was lost may have made it."""
        return next((n for n, v in self.versions.items() if deposit and v.deposit == deposit), None)

    def add(self, version: Version, number: int | None = None) -> int:
        """It gets the next number, unless a higher one is given."""
        if made := self.holding(version.deposit):
            return made
        if version.deposit and self.claims.pop(version.deposit, None) is None:
            raise ServiceError(
                "store_unavailable",
                "the upload took so long that the store discarded its files; send it again",
            )
        self.last_version = max(self.last_version + 1, number or 0)
        self.versions[self.last_version] = version
        self.settle(self.last_version, version.state)
        return self.last_version

    def settle(self, number: int, state: Literal["building", "ready", "failed"]) -> None:
        version = self.versions[number]
        version.state = state
        # A slow build does not displace a later upload that finished first.
        if state == "ready" and version.activate and number > (self.default_version or 0):
            self.make_default(number)

    def make_default(self, number: int) -> None:
        """The versions that this rolls back or passes over no longer serve unless asked for."""
        current = self.default_version or 0
        for other, version in self.versions.items():
            if number < other <= current or (current < other < number and version.state == "ready"):
                version.activate = False
        self.default_version, self.versions[number].activate = number, True
        self.versions[number].excluded = False

    def remove(self, numbers: list[int]) -> None:
        self.versions = {n: kept for n, kept in self.versions.items() if n not in numbers}
        if (deleted := self.default_version) and deleted in numbers:
            active = [n for n, v in self.versions.items() if v.state == "ready" and v.activate]
            # A newer one was rolled back, though the release that did so may not have marked it.
            self.default_version = max((n for n in active if n < deleted), default=None)
            if self.default_version:
                self.versions[self.default_version].excluded = False
        if not self.versions:
            self.settings, self.unloaded = ModelSettings(), False


class BuiltModel(StoredRecord):
    plan: Plan
    signature: Signature
    files: dict[str, Digest]
    linkable: bool = False  # ONNX Runtime loads these files, and the upload's, through hard links
