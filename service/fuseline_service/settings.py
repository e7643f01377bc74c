"""The settings of `fuseline serve`: flags first, then FUSELINE_* variables, then defaults."""

import os
import re
from pathlib import Path
from typing import Self

import psutil
from pydantic import Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from fuseline_service.errors import ServiceError


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "fuseline")


class BuildLimits(BaseSettings):
    """The settings that `fuseline plan` shares with the service."""

    model_config = SettingsConfigDict(env_prefix="FUSELINE_", env_ignore_empty=True, frozen=True)

    threads: int = Field(0, ge=0, le=4096)
    max_build_seconds: float = Field(1800, gt=0)
    max_build_bytes: int = Field(
        default_factory=lambda: psutil.virtual_memory().total * 3 // 4, gt=0
    )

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
            message = f"{source} can't be {fault['input']!r}: {reason}"
            raise ServiceError("invalid_setting", message) from None


class Settings(BuildLimits):
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    data_dir: Path = Field(default_factory=_default_data_dir)
    device: str = "auto"

    @field_validator("data_dir")
    @classmethod
    def _absolute(cls, folder: Path) -> Path:
        return folder.expanduser().resolve()

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda|cuda:\d+(,cuda:\d+)*", device):
            raise ValueError("use auto, cpu, cuda, cuda:N, or a list such as cuda:0,cuda:1")
        cards = [int(number) for number in re.findall(r"\d+", device)]
        if len(set(cards)) < len(cards):
            raise ValueError("it names a device twice")
        return device
