"""Runs problems in fp32 on the library's own kernels."""

import ctypes
import os
from functools import cache
from typing import Any

import numpy as np

from fuseline_kernels import library_path, manifest
from fuseline_kernels.backend import Backend, Candidate, Precision
from fuseline_kernels.cpu import (
    attention,
    elementwise,
    experts,
    linear,
    norm,
    preprocess,
    rotary,
    routing,
)
from fuseline_kernels.cpu.kernel import CpuKernel
from fuseline_kernels.extents import Extent
from fuseline_kernels.problems.attention import Attention
from fuseline_kernels.problems.elementwise import Elementwise
from fuseline_kernels.problems.experts import Experts, Routing
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.problems.norm import Norm
from fuseline_kernels.problems.problem import Problem, Weights
from fuseline_kernels.problems.rotary import Rotary
from fuseline_kernels.problems.vision import Preprocess
from fuseline_kernels.program import Program
from fuseline_kernels.support import Unavailable
from fuseline_kernels.tensors import Array, Tensor

_KERNELS: dict[type[Problem], CpuKernel[Any]] = {
    Attention: attention.KERNEL,
    Elementwise: elementwise.KERNEL,
    Experts: experts.KERNEL,
    Linear: linear.KERNEL,
    Norm: norm.KERNEL,
    Preprocess: preprocess.KERNEL,
    Rotary: rotary.KERNEL,
    Routing: routing.KERNEL,
}


@cache
def instruction_sets() -> tuple[str, ...]:
    """Those that this machine runs, the fastest first."""
    try:
        names = ctypes.CDLL(library_path()).fuseline_instruction_sets
    except OSError as error:
        raise Unavailable(str(error)) from error
    names.restype = ctypes.c_char_p
    return tuple(names().decode().split(", "))


def _kernel(problem: Problem) -> CpuKernel[Any]:
    kernel = _KERNELS.get(type(problem))
    if kernel is None or kernel.name not in manifest.load().kernels:
        raise Unavailable(f"There is no CPU kernel for {type(problem).__name__.lower()}.")
    return kernel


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
        if precision not in ("auto", "fp32"):
            raise Unavailable(f"CPU kernels compute in fp32; {precision} needs a GPU.")
        kernel = _kernel(problem)
        kernel.launches(problem)
        return (Candidate(kernel.name, precision),)

    def workspace_bytes(self, problem: Problem, candidate: Candidate) -> Extent:
        return sum(_kernel(problem).launches(problem).workspace)

    def build(self, problem: Problem, candidate: Candidate) -> Program:
        kernel = _kernel(problem)
        packed = Tensor(np.dtype(np.float32), (kernel.packed_size(problem),))
        return Program(
            backend="cpu",
            inputs=problem.inputs,
            outputs=problem.outputs,
            weights=(packed,) if problem.weight_shapes() else (),
            buckets=(kernel.launches(problem),),
        )

    def pack(self, problem: Problem, candidate: Candidate, weights: Weights) -> tuple[Array, ...]:
        if not problem.weight_shapes():
            return ()
        kernel = _kernel(problem)
        packed = np.zeros(kernel.packed_size(problem), np.float32)
        kernel.pack(problem, weights, packed)
        return (packed,)
