"""The protocol's responses. All but inference responses are validated as they are sent."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from fuseline_planner.contract.signature import Datatype


class _Response(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ServerMetadata(_Response):
    name: str
    version: str
    extensions: list[str]


class ServerLive(_Response):
    live: bool


class ServerReady(_Response):
    ready: bool


class ModelReady(ServerReady):
    name: str


class TensorMetadata(_Response):
    name: str
    datatype: Datatype
    shape: list[int] = Field(description="An axis of any size is -1.")


class ModelMetadata(_Response):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class _Config(BaseModel):
    """It also has the other fields of the config that the model was loaded with."""

    model_config = ConfigDict(extra="allow")


class OutputConfig(_Config):
    name: str
    data_type: str = Field(examples=["TYPE_FP32"])
    dims: list[int] = Field(description="Without any batch axis, unless max_batch_size is 0.")


class InputConfig(OutputConfig):
    format: str = Field(examples=["FORMAT_NONE"])
    optional: bool


class ModelConfig(_Config):
    name: str
    platform: str
    backend: str
    max_batch_size: int
    input: list[InputConfig]
    output: list[OutputConfig]
    dynamic_batching: dict[str, Any] = Field({}, description="Present where batching is on.")


class Duration(_Response):
    count: int
    ns: int


class _ComputeStatistics(_Response):
    compute_infer: Duration
    compute_input: Duration
    compute_output: Duration


class InferStatistics(_ComputeStatistics):
    success: Duration
    fail: Duration
    queue: Duration
    cache_hit: Duration
    cache_miss: Duration


class BatchStatistics(_ComputeStatistics):
    batch_size: int


class VersionStatistics(_Response):
    name: str
    version: str
    last_inference: int = Field(description="In milliseconds since 1970.")
    inference_count: int
    execution_count: int
    inference_stats: InferStatistics
    batch_stats: list[BatchStatistics]


class ModelStatistics(_Response):
    model_stats: list[VersionStatistics]


class IndexEntry(_Response):
    name: str
    version: str
    state: Literal["READY", "LOADING", "UNAVAILABLE"]
    reason: str = Field("", description="Why it is unavailable.")


class BinaryData(_Response):
    binary_data_size: int


class OutputTensor(TensorMetadata):
    shape: list[int]
    data: list[float | bool | str] = Field([], description="Flat; absent if it is sent as bytes.")
    parameters: BinaryData | None = None


class ModelInferResponse(_Response):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[OutputTensor]
