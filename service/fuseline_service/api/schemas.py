"""The JSON bodies of the API. Every field here is public."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from fuseline_planner.contract.plan import Counts, Speedup
from fuseline_planner.contract.signature import Datatype, Port
from fuseline_planner.contract.text import Task
from fuseline_service.store.records import MAX_WORKERS

EXAMPLE = "example"  # the model that the examples upload, call and delete
EXAMPLE_ROW = [1.0, 2.0, 3.0, 4.0]

_DAY_MS = 86_400_000

Positive = Annotated[int, Field(ge=1, le=2**31, strict=True)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Error(BaseModel):
    error: str = Field(examples=["the model has no input 'y'; there are: 'x'"])
    code: str = Field(examples=["invalid_input"])


class VersionQuery(_StrictModel):
    version: int | None = Field(None, description="If omitted, the default version.")


class DeleteQuery(_StrictModel):
    version: int | None = Field(None, description="If omitted, all versions are deleted.")


class RolloutQuery(_StrictModel):
    wait: bool = Field(True, description="If false, answer at once and build in the background.")
    activate: bool = Field(True, description="Whether it becomes the default version, once ready.")


class UploadQuery(RolloutQuery):
    name: str | None = Field(None, description="The model's name, if the body is a bare ONNX file.")
    options: str | None = Field(
        None, description="Plan options as JSON, if the body is a bare ONNX file."
    )


class ReplanQuery(RolloutQuery, VersionQuery):
    pass


class Patch(_StrictModel):
    default_version: Positive | None = None
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS, strict=True)] | None = None
    max_batch_tokens: Positive | None = None
    max_queue: Positive | None = None
    timeout_ms: Annotated[int, Field(ge=1, le=_DAY_MS, strict=True)] | None = None


class ModelView(BaseModel):
    name: str
    version: int
    state: Literal["building", "ready", "failed", "unloaded"]
    stage: Annotated[str | None, Field(description="How far a build has come, in words.")] = None
    device: str
    error: str | None = None
    graph_hash: str | None = None
    plan_cached: bool | None = None
    inputs: tuple[Port, ...] | None = None
    outputs: tuple[Port, ...] | None = None
    tasks: Annotated[
        tuple[Task, ...] | None,
        Field(description="Its text tasks, if it was uploaded with a tokenizer."),
    ] = None
    counts: Counts | None = None
    speedup: tuple[Speedup, ...] | None = None
    warnings: Annotated[
        list[str] | None,
        Field(description="How this default version breaks callers of the one that it replaced."),
    ] = None
    versions: list[int]
    default_version: int | None
    workers: int
    max_batch_tokens: int
    max_queue: int
    timeout_ms: int


class ModelList(BaseModel):
    models: list[ModelView]


class FallbackCount(BaseModel):
    engine: str
    code: str
    count: int


class CacheCounts(BaseModel):
    hits: int
    misses: int


class Stats(BaseModel):
    models: int
    counts: Counts
    fallbacks: list[FallbackCount]
    plan_cache: CacheCounts


class Health(BaseModel):
    status: Literal["alive", "ready"]


class InferBody(_StrictModel):
    model: str
    inputs: dict[str, Any] = Field(
        {}, description='By name: a nested list, or {"shape": [...], "data": [...]}.'
    )
    version: int | None = None
    outputs: list[str] | None = None
    timeout_ms: float | None = Field(None, gt=0, allow_inf_nan=False)


class Output(BaseModel):
    datatype: Datatype
    shape: list[int] | None = Field(description="Null for a SEQUENCE or a MAP.")
    data: Any = Field(description="A tensor's values, flat and row-major.", examples=[[0.5, 0]])


class InferTiming(BaseModel):
    queue_ms: float
    compute_ms: float


class InferResponse(BaseModel):
    model: str
    version: int
    outputs: dict[str, Output]
    timing: InferTiming
