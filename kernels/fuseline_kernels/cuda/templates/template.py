"""What all kernel templates have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar, Generic, Literal, TypeAlias, TypeVar

import ml_dtypes
import numpy as np

from fuseline_kernels.backend import Candidate, Precision
from fuseline_kernels.cuda.calls import ELEMENTS, Address, TritonCall
from fuseline_kernels.cuda.limits import DeviceLimits
from fuseline_kernels.extents import Extent, product, terms
from fuseline_kernels.problems.problem import Problem, Weights
from fuseline_kernels.program import Pointer
from fuseline_kernels.support import InvalidConfig, Unavailable, Vectorization
from fuseline_kernels.tensors import Array, DType, Tensor, View

P = TypeVar("P", bound=Problem)
Config: TypeAlias = dict[str, int]
# How a product is computed: on tensor cores from int8, halves or rounded fp32, or by plain FMAs.
ProductMode: TypeAlias = Literal["int8", "half", "tf32", "exact"]

FP32: DType = np.dtype(np.float32)
INT8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
FLOATS: dict[str, DType] = {
    "fp32": FP32,
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def retyped(tensors: Iterable[Tensor], dtype: DType, *slots: int) -> tuple[Tensor, ...]:
    """The tensors, with those in `slots` in another type; all of them if no slot is named."""
    return tuple(
        replace(tensor, dtype=dtype) if slot in slots or not slots else tensor
        for slot, tensor in enumerate(tensors)
    )


def channels_last(tensor: Tensor) -> Tensor:
    images, channels, height, width = tensor.shape
    return Tensor(tensor.dtype, (images, height, width, channels), channels_last=True)


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise Unavailable(f"the CUDA kernel takes at most {limit} {what}, not {count}")


def require_dense_rows(length: int, **views: View) -> None:
    for name, view in views.items():
        if length > 1 and view.strides[-1] != 1:
            raise Vectorization(f"{name} has stride {view.strides[-1]} along its last axis, not 1")


@dataclass
class Schedule:
    """The calls of one bucket, and the workspace that they share."""

    max_rows: int | None
    calls: list[TritonCall] = field(default_factory=list)
    buffers: list[Extent] = field(default_factory=list)

    def allocate(self, dtype: DType, *shape: Extent) -> Address:
        self.buffers.append(product(shape) * dtype.itemsize)
        return Address(Pointer("workspace", len(self.buffers) - 1), dtype)


class KernelTemplate(ABC, Generic[P]):
    """A kernel for one problem, at one precision, on one architecture."""

    row_limits: ClassVar[tuple[int, ...]] = ()  # where the best configuration changes

    def __init__(self, kernel: str, problem: P, precision: Precision, limits: DeviceLimits) -> None:
        for tensor in (*problem.inputs, *problem.outputs):
            if tensor.dtype.name not in ELEMENTS:
                raise Unavailable(f"there is no CUDA kernel for {tensor.dtype.name} tensors")
        self.kernel = kernel  # its name in build.toml
        self.problem, self.limits = problem, limits
        self.requested_precision = precision
        # Only a kernel that does quantise a product sets this to "int8", and its candidates say so.
        self.precision: Precision = "auto" if precision == "int8" else precision
        self.inputs, self.outputs = problem.inputs, problem.outputs
        self.weights: tuple[Tensor, ...] = ()
        self.rows: Extent = 0
        self.declare()

    @abstractmethod
    def declare(self) -> None:
        """Refuse the problem, or set the tensors' formats and the extent that picks a bucket."""

    @abstractmethod
    def configs(self, rows: int | None) -> list[Config]:
        """The configurations that suit this many rows (None is very many), the default first."""

    @abstractmethod
    def calls(self, config: Config, schedule: Schedule) -> Iterator[TritonCall]: ...

    def pack(self, weights: Weights) -> tuple[Array, ...]:
        return ()

    def working_type(self, *slots: int) -> DType:
        """The type in which the kernel takes these inputs."""
        own = {self.problem.inputs[slot].dtype for slot in slots}
        if foreign := own - set(FLOATS.values()):
            raise Unavailable(f"{self.kernel} does not support {foreign.pop().name} tensors")
        return FLOATS.get(self.precision, own.pop() if len(own) == 1 else FP32)

    def arithmetic(self, dtype: DType) -> ProductMode:
        if dtype != FP32:
            return "int8" if dtype == INT8 else "half"
        return "tf32" if self.precision == "auto" else "exact"

    def input(self, slot: int, start: Extent = 0) -> Address:
        dtype = self.inputs[slot].dtype
        return Address(Pointer("input", slot, start * dtype.itemsize), dtype)

    def output(self, slot: int, start: Extent = 0) -> Address:
        dtype = self.outputs[slot].dtype
        return Address(Pointer("output", slot, start * dtype.itemsize), dtype)

    def weight(self, slot: int) -> Address:
        return Address(Pointer("weight", slot), self.weights[slot].dtype)

    def bucket_limits(self) -> tuple[int | None, ...]:
        """Each bucket's row limit, leaving out buckets that only an empty request could reach."""
        if isinstance(self.rows, int):
            return (None,)
        return (*(limit for limit in self.row_limits if limit >= self._least_rows), None)

    @property
    def _least_rows(self) -> int:
        """The rows of the smallest non-empty request, or 1 if that can't be worked out."""
        match terms(self.rows):
            case ((monomial, factor),) if all(atom.kind == "symbol" for atom in monomial):
                return max(factor, 1)
        return 1

    def fewest_rows(self, limit: int | None) -> int:
        """The fewest rows of a request in the bucket that ends at `limit`."""
        if isinstance(self.rows, int):
            return self.rows
        earlier = max((n for n in self.row_limits if limit is None or n < limit), default=0)
        return (earlier // self._least_rows + 1) * self._least_rows

    def _choices(self) -> list[list[Config]]:
        counts = (self.rows,) if isinstance(self.rows, int) else self.bucket_limits()
        choices = [self.configs(rows) for rows in counts]
        if not all(choices):
            raise Unavailable(
                f"no tile of {self.kernel} fits the {self.limits.shared_bytes} bytes of shared"
                f" memory of sm_{self.limits.capability}"
            )
        return choices

    def candidates(self) -> tuple[Candidate, ...]:
        """The nth candidate has each bucket's nth configuration, or its default past the last."""
        choices = self._choices()
        return tuple(
            Candidate(
                self.kernel,
                self.precision,
                tuple(tuple(each[n if n < len(each) else 0].items()) for each in choices),
            )
            for n in range(max(map(len, choices)))
        )

    def schedules(self, candidate: Candidate) -> list[Schedule]:
        limits, configs = self.bucket_limits(), [dict(config) for config in candidate.configs]
        if len(configs) != len(limits):
            raise InvalidConfig(f"the problem needs {self.kernel} in {len(limits)} configurations")
        known = [config for each in self._choices() for config in each]
        schedules = []
        for limit, config, following in zip(limits, configs, [*configs[1:], None], strict=True):
            if config not in known:
                raise InvalidConfig(f"{self.kernel} has no configuration {config} for this problem")
            if config != following:
                schedule = Schedule(limit)
                schedule.calls.extend(self.calls(config, schedule))
                schedules.append(schedule)
        return schedules
