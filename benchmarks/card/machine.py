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
from fuseline_kernels.cuda.backend import CudaBackend
from fuseline_kernels.cuda.compiler import require_triton
from fuseline_kernels.cuda.device import DRIVER_VARIABLE, Driver, describe
from fuseline_kernels.cuda.limits import architecture
from fuseline_kernels.targets import select
from fuseline_planner.runtime.cuda_provider import cuda_provider_problem, ort_kernel_problem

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
    ort_kernel_problem: str | None  # why ORT's own kernels can't run on the card, if they can't
    has_torch: bool

    def backend(self) -> Backend:
        return select(f"cuda:{self.device}", staged=self.provider_problem is not None)

    def offline(self) -> Backend:
        """It compiles for this card and runs nothing."""
        return CudaBackend(describe(Driver(), self.device), "offline", self.device)

    def torch_device(self) -> str | None:
        """Where PyTorch runs the peers, if it can. A rehearsal has them on the CPU."""
        if not self.has_torch:
            return None
        import torch

        if not self.from_gpu:
            return "cpu"
        return f"cuda:{self.device}" if torch.cuda.is_available() else None

    def reportable(self, timings: Result) -> Result:
        return timings if self.from_gpu else {"rehearsed": True}

    def summary(self) -> Result:
        versions = {"python": platform.python_version()}
        for name in _PACKAGES:
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
        notes = [] if self.from_gpu else [_REHEARSAL]
        if self.provider_problem:
            notes.append(f"Checks in ORT are staged, and no model serves: {self.provider_problem}")
        elif self.ort_kernel_problem:
            notes.append(f"There is no stock ORT to compare with: {self.ort_kernel_problem}")
        if not self.has_torch:
            notes.append("There is no PyTorch to compare with.")
        return {"note": "\n".join(notes) or None, **asdict(self), "versions": versions}


def examine(device: int) -> Machine:
    """Raises `Unavailable` if none of our kernels can run."""
    card = describe(Driver(), device)
    architecture(card.limits.capability)
    require_triton()
    from_gpu = not hasattr(ctypes.CDLL(os.environ.get(DRIVER_VARIABLE)), "standin_dispatch")
    problem = cuda_provider_problem(device)
    return Machine(
        from_gpu,
        device,
        card.model,
        f"sm_{card.limits.capability}",
        problem,
        problem or ort_kernel_problem(device),
        has_torch=find_spec("torch") is not None,
    )
