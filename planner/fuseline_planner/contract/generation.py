"""What a plan says about generating, and how a worker runs the model for one step."""

from pathlib import Path
from typing import Self

from fuseline_planner.contract.record import Record

STEP_MODEL = "step.onnx"  # in a built folder
_FORMAT = "step.json"

# The step model's inputs and its output. Each row is one new token.
TOKENS, POSITIONS, SEQUENCES = "step/tokens", "step/positions", "step/sequences"
PAGE_TABLE, LAST_ROWS, LOGITS = "step/page_table", "step/last_rows", "step/logits"


class GenerationPlan(Record):
    layers: int  # that have a key-value cache
    windows: tuple[int, ...] = ()  # the sliding windows among them, in tokens
    cache_bytes_per_token: int
    batching: bool = True  # whether sequences share steps and prefixes
    reason: str | None = None  # why they do not
    relative_error: float | None = None  # of the logits; None if there was no device to run on
    tolerance: float
    noise_floor: float | None = None
    cuda_graphs: bool = False
    chat: bool = False  # whether there is a chat template


class CacheInput(Record):
    name: str
    dtype: str
    page_shape: tuple[int, ...]


class SharedWeight(Record):
    """A tensor of the step model that model.onnx has too."""

    name: str
    name_in_model: str
    file: str
    offset: int
    onnx_type: int
    shape: tuple[int, ...]
    size: int  # in bytes


class StepFormat(Record):
    """Private to one release, like all else in a built folder."""

    caches: tuple[CacheInput, ...]
    page_bytes: int  # in all layers together
    context: int
    vocabulary: int
    shared: tuple[SharedWeight, ...] = ()

    def write(self, folder: Path) -> None:
        (folder / _FORMAT).write_text(self.model_dump_json(), "utf-8")

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.model_validate_json((folder / _FORMAT).read_bytes())
