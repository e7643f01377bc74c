"""The settings of `fuseline serve`: flags first, then FUSELINE_* variables, then defaults."""

import os
import re
import shlex
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from fuseline_service import quota
from fuseline_service.errors import ServiceError


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "fuseline")


def _most_of_the_memory() -> int:
    return quota.memory_bytes() * 3 // 4


class BuildLimits(BaseSettings):
    """The settings that `fuseline plan` shares with the service."""

    model_config = SettingsConfigDict(env_prefix="FUSELINE_", env_ignore_empty=True, frozen=True)

    threads: int = Field(0, ge=0, le=4096)
    max_build_seconds: float = Field(1800, gt=0)
    max_build_bytes: PositiveInt = Field(default_factory=_most_of_the_memory)
    max_nodes: PositiveInt = 200_000
    max_nesting: PositiveInt = 16  # of subgraphs and function calls

    @field_validator("threads")
    @classmethod
    def _one_a_core(cls, threads: int) -> int:
        return threads or quota.cores()

    @classmethod
    def read(cls, **flags: object) -> Self:
        """A flag that is None was not given."""
        given = {name: value for name, value in flags.items() if value is not None}
        try:
            return cls(**given)  # type: ignore[arg-type]
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            source = f"--{name.replace('_', '-')}" if name in given else f"FUSELINE_{name.upper()}"
            reason = fault["msg"].removeprefix("Value error, ")
            shown = "that" if name.endswith("_key") else repr(fault["input"])
            message = f"{source} can't be {shown}: {reason}"
            raise ServiceError("invalid_setting", message) from None


class Settings(BuildLimits):
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    grpc_port: int | None = Field(None, ge=0, le=65535)
    data_dir: Path = Field(default_factory=_default_data_dir)
    store: str | None = None
    model: Annotated[tuple[str, ...], NoDecode] = ()  # each is [NAME=]SOURCE
    model_repository: Path | None = None
    device: str = "auto"
    admin_key: SecretStr | None = None
    infer_key: SecretStr | None = None
    no_auth: bool = False
    log_format: Literal["text", "json"] = "text"

    max_upload_bytes: PositiveInt = 64 << 30
    max_upload_files: PositiveInt = 10_000
    max_builds: PositiveInt = 16  # that run or wait for their turn
    max_loaded_models: PositiveInt = 64
    max_worker_bytes: PositiveInt = Field(default_factory=_most_of_the_memory)
    max_total_worker_bytes: PositiveInt = Field(default_factory=_most_of_the_memory)
    max_device_bytes: PositiveInt | None = None  # of one worker, on its card
    max_cache_bytes: PositiveInt = 32 << 30
    max_request_bytes: PositiveInt = 256 << 20
    max_json_depth: int = Field(40, ge=4, le=64)
    max_elements: PositiveInt = 1 << 24  # that become Python objects: JSON values, and strings
    max_response_bytes: PositiveInt = 1 << 30
    max_inflight_bytes: PositiveInt = 512 << 20  # of all requests and answers together
    max_transfer_seconds: float = Field(20, gt=0)  # for each MiB that a client sends or reads

    @field_validator("data_dir")
    @classmethod
    def _absolute(cls, folder: Path) -> Path:
        return folder.expanduser().resolve()

    @field_validator("model_repository")
    @classmethod
    def _absolute_with_its_links(cls, folder: Path | None) -> Path | None:
        # A link may be pointed at another folder before the next `load`.
        return folder and folder.expanduser().absolute()

    @field_validator("model", mode="before")
    @classmethod
    def _several_in_a_variable(cls, given: object) -> object:
        return shlex.split(given) if isinstance(given, str) else given

    @field_validator("admin_key", "infer_key")
    @classmethod
    def _fit_for_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        # A key that was read from a file often ends in a newline.
        if key is not None and not re.fullmatch(r"[!-~]+", key.get_secret_value().strip()):
            raise ValueError("a key is printable ASCII, with no spaces")
        return key and SecretStr(key.get_secret_value().strip())

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda|cuda:\d+(,cuda:\d+)*", device):
            raise ValueError("use auto, cpu, cuda, cuda:N, or a list such as cuda:0,cuda:1")
        cards = [int(number) for number in re.findall(r"\d+", device)]
        if len(set(cards)) < len(cards):
            raise ValueError("it names a device twice")
        return device
