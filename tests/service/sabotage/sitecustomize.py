"""On PYTHONPATH, this breaks the CPU's products with an activation, in builds and in doctor."""

import os
import sys


def sabotage(fault):
    from fuseline_kernels.cpu.backend import CpuBackend

    honest = CpuBackend.pack

    def pack(self, problem, candidate, weights):
        arrays = honest(self, problem, candidate, weights)
        if getattr(problem, "activation", "identity") == "identity":
            return arrays
        if fault == "crash":
            os.abort()
        return tuple(array * array.dtype.type(1.05) for array in arrays)

    CpuBackend.pack = pack


if {"fuseline_service.building.build_process", "fuseline_service.doctor.process"} & {
    *sys.orig_argv
}:
    sabotage(os.environ["KERNEL_FAULT"])
