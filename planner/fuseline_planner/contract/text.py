"""What a model can do with text, and how a text becomes its inputs."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import numpy.typing as npt

from fuseline_planner.contract.generation import GenerationPlan
from fuseline_planner.contract.record import Record

TOKENIZER = "tokenizer.json"  # among an upload's companion files
# Our copy has a name of its own, since a user may keep the original in a plan's folder.
BUILT_TOKENIZER = "text.tokenizer.json"
_FORMAT = "text.json"

_Array: TypeAlias = npt.NDArray[Any]
Task: TypeAlias = Literal["embed", "rerank", "classify", "generate"]
Pooling: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len", "weighted_mean", "last"]
Role: TypeAlias = Literal["ids", "mask", "type_ids", "positions", "cache", "uses_cache"]
Scoring: TypeAlias = Literal["softmax", "sigmoid", "none"]


class TextPlan(Record):
    """The part of a plan that is derived from the companion files."""

    tasks: tuple[Task, ...] = ()
    reason: str | None = None  # why there is no task, with the remedy
    max_length: int | None = None  # in tokens, special ones included
    pooling: tuple[Pooling, ...] = ()  # several are concatenated; none if the model pools itself
    dimensions: int | None = None
    normalize: bool = False  # whether /v1/embeddings gives vectors of length 1
    prompts: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)
    default_prompt: str | None = None  # its name
    labels: tuple[str, ...] = ()
    generation: GenerationPlan | None = None


class TextInput(Record):
    name: str
    role: Role
    empty_shape: tuple[int, ...] = ()  # of a cache, without the batch


class ChatFormat(Record):
    template: str | None
    special_tokens: dict[str, str]  # by the names that a template knows them by
    end_ids: tuple[int, ...]  # the tokens that end an answer


class TextFormat(Record):
    """Private to one release, like all else in a built folder."""

    highest_id: int  # of the tokenizer
    inputs: tuple[TextInput, ...] = ()
    output: str = ""  # of [batch, width]
    chat: ChatFormat | None = None  # only of a model that generates
    fixed_length: int | None = None  # that every text is padded to
    lowercase: bool = False
    pools_prompt: bool = True  # whether a prompt's tokens count in the pooling
    scoring: Scoring = "softmax"

    def write(self, folder: Path) -> None:
        (folder / _FORMAT).write_text(self.model_dump_json(), "utf-8")

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.model_validate_json((folder / _FORMAT).read_bytes())


def text_feeds(
    inputs: Iterable[TextInput], ids: _Array, mask: _Array, type_ids: _Array
) -> dict[str, _Array]:
    """For texts that are padded on the right. The caller casts them to the model's types."""
    by_role = {
        "ids": ids,
        "mask": mask,
        "type_ids": type_ids,
        "positions": np.arange(ids.shape[1]) * mask,
        "uses_cache": np.zeros(1, bool),
    }
    return {
        each.name: np.zeros((len(ids), *each.empty_shape))
        if each.role == "cache"
        else by_role[each.role]
        for each in inputs
    }
