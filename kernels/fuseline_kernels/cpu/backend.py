"""Runs problems on the library's own kernels."""

import ctypes
import os
from functools import cache
from typing import Any

import numpy as np

from fuseline_kernels import library_path
from fuseline_kernels.backend import Backend, Candidate, Precision
from fuseline_kernels.cpu.kernel import CpuKernel
from fuseline_kernels.extents import Extent
from fuseline_kernels.problems.problem import Problem, Weights
from fuseline_kernels.program import Program
from fuseline_kernels.registry import KernelRegistry
from fuseline_kernels.support import Unavailable
from fuseline_kernels.tensors import Array, Tensor

_REGISTRY = KernelRegistry[CpuKernel[Any]]("cpu")


@cache
def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this machine supports, the fastest first."""
    try:
        names = ctypes.CDLL(library_path()).fuseline_instruction_sets
    except OSError as error:
        raise Unavailable(str(error)) from error
    names.restype = ctypes.c_char_p
    return tuple(names().decode().split(", "))


class CpuBackend(Backend):
    kind = "cpu"
    mode = "direct"

    def __init__(self) -> None:
        self.hardware = os.environ.get("FUSELINE_CPU_ISA") or instruction_sets()[0]
        if self.hardware not in instruction_sets():
            raise Unavailable(
                f"FUSELINE_CPU_ISA is {self.hardware}, but this machine runs only "
                f"{', '.join(instruction_sets())}; choose one of those, or unset it."
            )
        self.name = f"cpu-{self.hardware}"

    def candidates(self, problem: Problem, precision: Precision) -> tuple[Candidate, ...]:
        if precision not in ("auto", "fp32", "int8"):
            raise Unavailable(f"CPU kernels compute in fp32 or int8; {precision} needs a GPU.")

        def offer(name: str, kernel: type[CpuKernel[Any]]) -> list[Candidate]:
            instance = kernel(problem, self.hardware, precision)
            instance.launches()
            stays_float = precision == "int8" and not instance.rounds_rows()
            return [Candidate(name, "auto" if stays_float else precision)]

        return _REGISTRY.candidates(problem, offer)

    def _kernel(self, problem: Problem, candidate: Candidate) -> CpuKernel[Any]:
        return _REGISTRY.kernel(problem, candidate)(problem, self.hardware, candidate.precision)

    def workspace_bytes(self, problem: Problem, candidate: Candidate) -> Extent:
        return sum(self._kernel(problem, candidate).launches().workspace)

    def build(self, problem: Problem, candidate: Candidate) -> Program:
        kernel = self._kernel(problem, candidate)
        packed = Tensor(np.dtype(np.float32), (kernel.packed_size(),))
        return Program(
            backend="cpu",
            inputs=problem.inputs,
            outputs=problem.outputs,
            weights=(packed,) if problem.weight_shapes() else (),
            buckets=(kernel.launches(),),
        )

    def pack(self, problem: Problem, candidate: Candidate, weights: Weights) -> tuple[Array, ...]:
        if not problem.weight_shapes():
            return ()
        kernel = self._kernel(problem, candidate)
        packed = np.zeros(kernel.packed_size(), np.float32)
        kernel.pack(weights, packed)
        return (packed,)
