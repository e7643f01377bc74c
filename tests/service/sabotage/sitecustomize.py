"""On PYTHONPATH, this breaks Fuseline's child processes.

KERNEL_FAULT spoils the CPU's products with an activation, in builds and in doctor. WORKER_FAULTS
names a JSON file with the lengths of text that crash a worker: {"planned": [...], "source": [...]}.
"""

import ctypes
import json
import os
import resource
import sys
from pathlib import Path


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


def sabotage_runs(faults):
    from fuseline_planner.runtime.sessions import Session

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    honest_init, honest_run = Session.__init__, Session.run

    def init(self, *arguments, our_kernels=False, **named):
        honest_init(self, *arguments, our_kernels=our_kernels, **named)
        self.kind = "planned" if our_kernels else "source"

    def run(self, feeds, *arguments, **named):
        lengths = json.loads(faults.read_text()).get(self.kind, ())
        if "input_ids" in feeds and feeds["input_ids"].shape[1] in lengths:
            ctypes.string_at(0)
        return honest_run(self, feeds, *arguments, **named)

    Session.__init__, Session.run = init, run


builders = {"fuseline_service.building.build_process", "fuseline_service.building.doctor.process"}
if "KERNEL_FAULT" in os.environ and builders.intersection(sys.orig_argv):
    sabotage(os.environ["KERNEL_FAULT"])
if "WORKER_FAULTS" in os.environ and "fuseline_service.serving.worker_process" in sys.orig_argv:
    sabotage_runs(Path(os.environ["WORKER_FAULTS"]))
