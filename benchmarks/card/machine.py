"""What there is to run on, and to compare with."""

import contextlib
import ctypes
import os
import platform
from dataclasses import asdict, dataclass
from importlib import metadata
from importlib.util import find_spec

from benchmarks.card.jobs import Result
from fuseline_kernels.backend import Backend
from fuseline_kernels.cuda.compiler import require_triton
from fuseline_kernels.cuda.device import DRIVER_VARIABLE, Driver, describe
from fuseline_kernels.cuda.limits import architecture
from fuseline_kernels.targets import select
from fuseline_planner.runtime.cuda_provider import cuda_provider_problem

_PACKAGES = ("onnxruntime", "onnxruntime-gpu", "onnx", "onnx-ir", "triton", "torch", "numpy")
_REHEARSAL = (
    "NOT FROM A GPU: the driver is the tests' stand-in, which interprets each kernel's source."
    " The timing code ran at small sizes, and its times were thrown away."
)


@dataclass(frozen=True)
class Machine:
    from_gpu: bool
    device: int
    card: str
    target: str
    provider_problem: str | None  # why ORT's CUDA provider is not there, if it is not
    has_torch: bool

    def backend(self) -> Backend:
        return select(f"cuda:{self.device}", staged=self.provider_problem is not None)

    def reportable(self, timings: Result) -> Result:
        return timings if self.from_gpu else {"rehearsed": True}

    def summary(self) -> Result:
        versions = {"python": platform.python_version()}
        for name in _PACKAGES:
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
        note = None if self.from_gpu else _REHEARSAL
        if self.from_gpu and self.provider_problem:
            note = f"The checks are staged, and no whole model is timed: {self.provider_problem}"
        return {"note": note, **asdict(self), "versions": versions}


def examine(device: int) -> Machine:
    """Raises `Unavailable` if none of our kernels can run."""
    card = describe(Driver(), device)
    architecture(card.limits.capability)
    require_triton()
    from_gpu = not hasattr(ctypes.CDLL(os.environ.get(DRIVER_VARIABLE)), "standin_dispatch")
    return Machine(
        from_gpu,
        device,
        card.model,
        f"sm_{card.limits.capability}",
        cuda_provider_problem(device) if from_gpu else "ORT's CUDA provider can't use the stand-in",
        has_torch=find_spec("torch") is not None,
    )
