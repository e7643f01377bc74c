"""The plan: what became of each part of a model, and why. It checks its own consistency."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self, TypeAlias

from pydantic import Field, computed_field, model_validator

from fuseline_planner.contract.advice import fallback_advice, near_miss_advice
from fuseline_planner.contract.batching import Batching, Padding
from fuseline_planner.contract.options import Options
from fuseline_planner.contract.record import Record
from fuseline_planner.contract.text import TextPlan

State: TypeAlias = Literal["analyzed", "applied", "inherited", "fallback"]
FallbackCode: TypeAlias = Literal[
    "unavailable",
    "invalid_config",
    "vectorization",
    "policy",
    "slower",
    "accuracy",
    "execution",
    "mismatch",
]
ProductType: TypeAlias = Literal["int8", "fp16", "bf16", "tf32", "fp32"]
SpeedVerdict: TypeAlias = Literal["faster", "same", "slower"]
Shapes: TypeAlias = dict[str, tuple[int, ...]]

_DEFECTS = ("execution", "mismatch")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


class Fallback(Record):
    code: FallbackCode
    message: str
    unexpected: bool

    @classmethod
    def because(cls, code: FallbackCode, message: str) -> Self:
        return cls(code=code, message=message, unexpected=code in _DEFECTS)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def advice(self) -> str:
        return fallback_advice(self.code, self.message)

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require(bool(self.message), "a fallback needs a message")
        _require(self.unexpected == (self.code in _DEFECTS), "only defects are unexpected")
        return self


class PartitionPlan(Record):
    id: int
    engine: str
    state: State
    nodes: tuple[str, ...]
    operators: tuple[str, ...] = ()  # the type of each node
    reads: tuple[int, ...] = ()  # the partitions whose results it takes
    flops: int | None = None  # of its nodes, estimated; plans of earlier releases have none
    kernel: str | None = None
    precision: ProductType | None = None  # in which our kernel multiplies by its weights, if any
    saved: tuple[str, ...] = ()
    workspace_bytes: int = 0
    deterministic: bool = True
    timing: dict[str, float] = Field(default_factory=dict)
    fallback: Fallback | None = None
    note: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        name = f"partition {self.id}"
        _require(
            (self.state == "analyzed") == (self.engine == "portable"),
            f"{name}: portable partitions, and no others, stay analyzed",
        )
        _require(
            (self.state == "fallback") == (self.fallback is not None),
            f"{name}: a reason exists exactly when the state is fallback",
        )
        _require(
            (self.state == "applied") == (self.kernel is not None),
            f"{name}: a kernel is named exactly when the state is applied",
        )
        return self


class Counts(Record):
    source_operations: int
    captured_operations: int
    values: int
    external_values: int
    virtual_values: int
    partitions: int
    portable: int
    recognized: int
    applied: int
    inherited: int
    fallback: int
    unexpected_fallback: int


def tally(partitions: Sequence[PartitionPlan]) -> dict[str, int]:
    """The fields of `Counts` that follow from the partitions."""
    states = Counter(part.state for part in partitions)
    return {
        "partitions": len(partitions),
        "portable": states["analyzed"],
        "recognized": len(partitions) - states["analyzed"],
        "applied": states["applied"],
        "inherited": states["inherited"],
        "fallback": states["fallback"],
        "unexpected_fallback": sum(p.fallback.unexpected for p in partitions if p.fallback),
    }


class Work(NamedTuple):
    """Estimated floating-point operations of one typical request."""

    ours: int  # in applied partitions; ONNX Runtime runs the inherited ones
    total: int


def work_of(partitions: Sequence[PartitionPlan]) -> Work:
    ours = sum(part.flops or 0 for part in partitions if part.state == "applied")
    return Work(ours, sum(part.flops or 0 for part in partitions))


class NearMissReport(Record):
    engine: str
    node: str
    message: str

    @computed_field  # type: ignore[prop-decorator]
    @property
    def advice(self) -> str:
        return near_miss_advice(self.engine, self.message)


class Verification(Record):
    scope: Literal["model", "partitions", "none"]
    relative_error: float | None = None  # the worst within that scope
    noise_floor: float | None = None
    tolerance: float
    shapes: tuple[Shapes, ...] = ()  # of the inputs that the whole model ran on
    note: str | None = None


# What stock ONNX Runtime was timed on. "exact" is a copy of an upload whose sums could saturate.
StockForm: TypeAlias = Literal["uploaded", "exact"]


class Speedup(Record):
    shapes: Shapes
    stock_ms: float
    planned_ms: float
    # Plans of earlier releases have neither.
    noise: float | None = None  # of both times together, as a share
    verdict: SpeedVerdict | None = None  # of the planned model
    stock_form: StockForm = "uploaded"


class Runtime(Record):
    """How ONNX Runtime is set up to run the built model."""

    provider: Literal["cpu", "cuda"] = "cpu"
    tf32: bool = False
    ort_fusions: bool = True
    # ONNX Runtime's own kernels do not run on the card, or they gave wrong answers there.
    source_on_cpu: bool = False


class Placement(Record):
    """Where ONNX Runtime runs the built model's nodes, on a card."""

    host_nodes: tuple[str, ...] = ()  # without arithmetic on shapes, which costs no copy
    copies: int = 0  # between the host and the card in each run, besides inputs and outputs
    cuda_graphs: bool = False  # whether requests replay from CUDA graphs
    reason: str | None = None  # why they do not


class Plan(Record):
    graph_hash: str
    target: str
    options: Options
    counts: Counts
    partitions: tuple[PartitionPlan, ...]
    near_misses: tuple[NearMissReport, ...] = ()
    verification: Verification
    batching: Batching
    padding: Padding | None = None
    speedup: tuple[Speedup, ...] = ()
    runtime: Runtime = Runtime()
    placement: Placement | None = None  # only if the model has been loaded on a card
    suggestion: str | None = None  # an option that would serve this model better
    text: TextPlan | None = None  # only if the upload has companion files

    @computed_field  # type: ignore[prop-decorator]
    @property
    def work_share(self) -> float | None:
        """The estimated share of the source's arithmetic that runs on Fuseline's kernels."""
        if any(part.flops is None for part in self.partitions):
            return None
        ours, total = work_of(self.partitions)
        return round(ours / max(total, 1), 4)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, count in tally(self.partitions).items():
            stated = getattr(self.counts, name)
            _require(stated == count, f"counts.{name} is {stated}, but the partitions give {count}")
        ids = {part.id for part in self.partitions}
        _require(len(ids) == len(self.partitions), "partition ids repeat")
        return self

    def with_note(self, note: str) -> Self:
        """With one more remark on its verification."""
        notes = "; ".join(filter(None, [self.verification.note, note]))
        verification = self.verification.model_copy(update={"note": notes})
        return self.model_copy(update={"verification": verification})

    def without_kernels(self, reason: Fallback) -> Self:
        """This plan with every applied partition fallen back, so that the source model serves."""
        declined = {"state": "fallback", "fallback": reason, "kernel": None, "saved": ()}
        declined |= {"workspace_bytes": 0, "deterministic": True, "timing": {}, "precision": None}
        partitions = tuple(
            part.model_copy(update=declined) if part.state == "applied" else part
            for part in self.partitions
        )
        counts = self.counts.model_copy(update=tally(partitions) | {"virtual_values": 0})
        runtime = self.runtime.model_copy(update={"tf32": False, "ort_fusions": False})
        changes = {"partitions": partitions, "counts": counts, "runtime": runtime}
        return self.model_validate(dict(self) | changes | {"speedup": (), "placement": None})
