"""What the back end needs from each kernel, and the arguments that kernels have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Generic, Literal, TypeVar, get_args

from fuseline_kernels.backend import Precision
from fuseline_kernels.extents import Extent, Shape
from fuseline_kernels.problems.functions import Activation
from fuseline_kernels.problems.problem import Problem, Weights
from fuseline_kernels.program import Argument, Bucket, Launch, Pointer
from fuseline_kernels.support import Unavailable, Vectorization
from fuseline_kernels.tensors import Array, Tensor, View

MAX_RANK = 12
MAX_OUTPUTS = 16  # of a linear kernel, in one launch
FLOAT_BYTES = 4

P = TypeVar("P", bound=Problem)


class CpuKernel(ABC, Generic[P]):
    """One problem on one instruction set."""

    def __init__(self, problem: P, instruction_set: str, precision: Precision = "auto") -> None:
        self.problem, self.instruction_set, self.precision = problem, instruction_set, precision

    @abstractmethod
    def launches(self) -> Bucket:
        """Raises a `SupportError` for what the kernel can't do."""

    def rounds_rows(self) -> bool:
        """Whether the kernel quantises activations to 8 bits. If not, it treats int8 as auto."""
        return False

    def packed_size(self) -> int:
        """The size, in floats, of the one flat array into which the weights are packed."""
        return 0

    def pack(self, weights: Weights, packed: Array) -> None:
        """Fills the array, which starts as zeros."""


def require_type(tensors: Iterable[Tensor], *names: str) -> None:
    for tensor in tensors:
        if tensor.dtype.name not in names:
            raise Unavailable(
                f"The CPU kernel takes {' or '.join(names)} here, not {tensor.dtype.name}."
            )


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise Unavailable(f"The CPU kernel takes at most {limit} {what}, not {count}.")


def require_dense_rows(view: View, length: int) -> None:
    if length > 1 and view.strides[-1] != 1:
        raise Vectorization(f"The CPU kernel needs rows of stride 1, not {view.strides[-1]}.")


def activation_number(activation: Activation) -> int:
    return get_args(Activation).index(activation)


def packed_at(offset: int) -> Pointer:
    return Pointer("weight", 0, offset * FLOAT_BYTES)


def grouped_launches(
    entry: str, shared: Sequence[Argument], outputs: Sequence[Sequence[Argument]]
) -> tuple[Launch, ...]:
    """Each launch takes the shared arguments, then those of up to `MAX_OUTPUTS` outputs."""
    groups = [outputs[i : i + MAX_OUTPUTS] for i in range(0, len(outputs), MAX_OUTPUTS)]
    return tuple(Launch(entry, (*shared, len(group), *chain(*group))) for group in groups)


def shape_arguments(shape: Shape) -> tuple[Extent, ...]:
    """What `CpuCall::shape` reads."""
    require_at_most(len(shape), MAX_RANK, "batch axes")
    return (len(shape), *shape)


def view_arguments(
    problem: Problem, view: View, *types: str, space: Literal["input", "output"] = "input"
) -> tuple[Argument, ...]:
    """What `CpuCall::view` reads. The tensor must have one of the types, by default float32."""
    tensor = (problem.inputs if space == "input" else problem.outputs)[view.slot]
    require_type([tensor], *(types or ["float32"]))
    return (Pointer(space, view.slot, view.offset * tensor.dtype.itemsize), *view.strides)
