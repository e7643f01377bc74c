"""Reads an upload's companion files. They are data: nothing in them is run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, PositiveInt, TypeAdapter, ValidationError
from tokenizers import CompiledTokenizer, Tokenizer

from fuseline_planner.contract.errors import InvalidCompanion, quoted
from fuseline_planner.contract.text import TOKENIZER

T = TypeVar("T")

_MAX_BYTES = 128 << 20  # the HTTP process loads the tokenizer; the largest known have 35 MB


class NoTask(Exception):
    """The model serves tensors alone. The message says why, and what to do about it."""


class ModelConfig(BaseModel):
    """What is needed of transformers' config.json."""

    id2label: dict[int, str | int] | None = None
    problem_type: str | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    head_dim: PositiveInt | None = None


class TokenizerConfig(BaseModel):
    model_max_length: float | None = None  # 1e30 stands for no limit


class Companions:
    """`files` are by their paths in the exporter's folder."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self._files = files

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def content(self, name: str) -> bytes:
        if name not in self._files:
            raise NoTask(f"it was uploaded without {quoted(name)}; upload the exporter's folder")
        if self._files[name].stat().st_size > _MAX_BYTES:
            raise InvalidCompanion(f"{quoted(name)} is larger than {_MAX_BYTES:,} bytes")
        return self._files[name].read_bytes()

    def text(self, name: str) -> str:
        try:
            return self.content(name).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise damaged(name, "it is not UTF-8 text") from None

    def read(self, name: str, schema: type[T]) -> T:
        try:
            return TypeAdapter(schema).validate_json(self.text(name))
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
            place = ".".join(map(str, fault["loc"]))
            raise damaged(name, f"{place}: {fault['msg']}" if place else fault["msg"]) from None

    def read_optional(self, name: str, schema: type[T]) -> T:
        """A file that is missing has all the defaults."""
        return self.read(name, schema) if name in self else schema()

    def tokenizer(self, copy: Path) -> CompiledTokenizer:
        """It is also saved as `copy`, without the padding and truncation that the file may fix."""
        text = self.text(TOKENIZER)
        try:
            settings = Tokenizer.from_str(text)
            settings.padding = settings.truncation = None
            tokenizer = settings.compile()
            tokenizer.encode("A first text, with \N{SNOWMAN} in it")
        except Exception as error:  # the library has no class for its errors
            raise damaged(TOKENIZER, error) from None
        settings.save(copy, pretty=False)
        return tokenizer


def damaged(name: str, cause: Any) -> InvalidCompanion:
    return InvalidCompanion(
        f"{quoted(name)} is damaged ({str(cause)[:200]}); download or export it again"
    )
