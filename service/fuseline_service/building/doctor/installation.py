"""Checks of what is installed. Each imports its own subject, which may be what is broken."""

import contextlib
import ctypes
import importlib
import platform
from importlib import metadata

from fuseline_kernels.support import Unavailable

REINSTALL = "reinstall Fuseline: `pip install --force-reinstall .` in its source tree"
ADD_CUDA = "install fuseline[cuda]"
OPERATOR_REMEDIES = {
    "ort_kernels": "install an ONNX Runtime that is built for this card; until then, a model that"
    " needs its kernels is refused",
    "cublas": f"{ADD_CUDA}; until then, a model that needs ONNX Runtime's kernels is refused",
    "cudnn": f"{ADD_CUDA}; until then, a model that leaves convolutions to ONNX Runtime is refused",
}

_LEAST_CUDA = 13  # what onnxruntime-gpu is built for, and drivers from 580 on provide
_CUDA_LIBRARIES = {
    "the CUDA runtime": ("libcudart.so.13", "libcudart.so.12"),
    "cuBLAS": ("libcublas.so.13", "libcublas.so.12"),
    "cuDNN": ("libcudnn.so.9",),
}


class Missing(Exception):
    def __init__(self, detail: str, remedy: str) -> None:
        super().__init__(detail)
        self.remedy = remedy


def _versions(*names: str) -> list[str]:
    found = []
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return found


def runtime() -> str:
    builds = _versions("onnxruntime", "onnxruntime-gpu")
    if len(builds) > 1:
        raise RuntimeError(f"{' and '.join(builds)} overwrite each other; uninstall both first")
    importlib.import_module("fuseline_planner.runtime.sessions")
    return f"{builds[0] if builds else 'a build from source'}, Python {platform.python_version()}"


def onnx_packages() -> str:
    importlib.import_module("fuseline_planner.pipeline.build")
    return ", ".join(_versions("onnx", "onnx-ir", "onnx-shape-inference", "numpy"))


def native_library() -> str:
    from fuseline_kernels import library_path, targets

    return f"{library_path()}, for {targets.select('cpu').name}"


def driver() -> str:
    from fuseline_kernels.cuda.device import Driver

    try:
        opened = Driver()
        version, count = opened.integer("cuDriverGetVersion"), opened.integer("cuDeviceGetCount")
    except Unavailable as obstacle:
        remedy = "install NVIDIA's driver, 580 or later; in a container, pass the GPU through"
        raise Missing(str(obstacle).partition("; ")[0], remedy) from None
    return f"CUDA {version // 1000}.{version % 1000 // 10}, with {count} card{'s' * (count != 1)}"


def card(index: int) -> str:
    from fuseline_kernels.cuda.device import Driver, describe
    from fuseline_kernels.cuda.limits import architecture

    try:
        found = describe(Driver(), index)
    except Unavailable as obstacle:
        raise Missing(str(obstacle), "see nvidia-smi and CUDA_VISIBLE_DEVICES") from None
    Driver().make_current(index)  # fails on a card that is full, or that another process owns
    limits = found.limits
    try:
        architecture(limits.capability)
    except Unavailable as obstacle:
        remedy = "use one of those cards; on this one, only ONNX Runtime's own kernels can serve"
        raise Missing(f"cuda:{index} is {found.model}, and {obstacle}", remedy) from None
    return (
        f"cuda:{index} is {found.model}: sm_{limits.capability}, {limits.multiprocessors}"
        f" multiprocessors, {limits.shared_bytes // 1024} KiB of shared memory"
    )


def triton() -> str:
    from fuseline_kernels.cuda.compiler import require_triton

    try:
        require_triton()
    except Unavailable:
        raise Missing("Triton, which compiles the CUDA kernels, is missing", ADD_CUDA) from None
    return ", ".join(_versions("triton")) or "a build from source"


def provider(index: int) -> str:
    from fuseline_kernels.cuda.device import Driver
    from fuseline_planner.runtime.cuda_provider import cuda_provider_problem

    if (problem := cuda_provider_problem(index)) is None:
        return "ONNX Runtime's CUDA provider starts"
    detail, _, remedy = problem.rpartition("; ")
    if Driver().integer("cuDriverGetVersion") // 1000 < _LEAST_CUDA:
        remedy = f"update NVIDIA's driver to 580 or later, for CUDA {_LEAST_CUDA}"
    raise Missing(detail, remedy)


def operators(library: str, index: int) -> str:
    """Runs operators that use the library, a key of `cuda_provider.TRIALS`, on the card."""
    from fuseline_planner.runtime.cuda_provider import compare_with_cpu
    from fuseline_planner.runtime.failures import SessionFailure

    try:
        return f"relative error {compare_with_cpu(library, index):.1e} against the CPU's result"
    except SessionFailure as failure:
        raise Missing(str(failure), OPERATOR_REMEDIES[library]) from None


def cuda_libraries() -> str:
    """Run this after `provider`, which loads the libraries that pip installed."""

    def loads(name: str) -> bool:
        try:
            ctypes.CDLL(name)
        except OSError:
            return False
        return True

    found = {title: next(filter(loads, names), "") for title, names in _CUDA_LIBRARIES.items()}
    if absent := [title for title, name in found.items() if not name]:
        raise Missing(f"not found: {', '.join(absent)}", ADD_CUDA)
    return ", ".join(found.values())
