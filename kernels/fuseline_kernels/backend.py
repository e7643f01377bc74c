"""What the planner asks of a back end: can you run this, and then, build it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from fuseline_kernels.extents import Extent
from fuseline_kernels.problems.problem import Problem, Weights
from fuseline_kernels.program import Program
from fuseline_kernels.tensors import Array

# "auto" keeps the problem's own types, with TF32 matmuls on CUDA. "int8" lets a kernel quantise a
# matmul's activations and weights; a kernel without a matmul treats it as "auto".
Precision: TypeAlias = Literal["auto", "fp32", "fp16", "bf16", "int8"]


@dataclass(frozen=True)
class Candidate:
    """One way to run a problem. It is plain data, which the plan cache stores."""

    kernel: str  # its name in build.toml
    precision: Precision = "auto"
    # One configuration for each of the back end's `bucket_limits`, as (name, value) pairs.
    configs: tuple[tuple[tuple[str, int], ...], ...] = ()
    deterministic: bool = True


class Backend(ABC):
    name: str  # the plan's target, such as "cpu-avx2" or "sm_90"
    kind: Literal["cpu", "cuda"]
    hardware: str  # what a tuning result holds for: the instruction set, or the card's model
    # "staged" runs CUDA kernels from ORT's CPU provider; "offline" compiles and can run nothing.
    mode: Literal["direct", "staged", "offline"]
    device: int = 0

    @abstractmethod
    def candidates(self, problem: Problem, precision: Precision) -> tuple[Candidate, ...]:
        """The ways to run the problem, the default first. Raises a `SupportError` if there is none.

        This is pure and cheap, and needs no device.
        """

    @abstractmethod
    def workspace_bytes(self, problem: Problem, candidate: Candidate) -> Extent:
        """An upper bound on the kernel's scratch memory, known before anything is built."""

    @abstractmethod
    def build(self, problem: Problem, candidate: Candidate) -> Program:
        """Raises `Execution` if it does not compile.

        The program's inputs and outputs are the problem's, in the type and the channel order
        that the kernel wants; converting them is the caller's job. One more output may follow,
        which is the first again in another type.
        """

    @abstractmethod
    def pack(self, problem: Problem, candidate: Candidate, weights: Weights) -> tuple[Array, ...]:
        """The arrays for the program's `weights`."""

    def prepare(self, work: Iterable[tuple[Problem, Candidate]]) -> None:  # noqa: B027
        """Compile ahead of `build`, in parallel, where that takes time."""

    def export_code(self, work: Iterable[tuple[Problem, Candidate]]) -> bytes:
        """What has been compiled for this work, for the plan cache to keep."""
        return b""

    def preload_code(self, code: bytes) -> None:  # noqa: B027
        """Take back what `export_code` gave, so that building the same work compiles nothing."""

    def bucket_limits(self, problem: Problem, candidate: Candidate) -> tuple[int | None, ...]:
        """The row counts at which the candidate's kernel may change its configuration."""
        return (None,)
