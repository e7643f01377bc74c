"""The part of a cache key that names the target and the software versions."""

import hashlib
from functools import cache
from importlib import metadata
from pathlib import Path

from fuseline_kernels.backend import Backend
from fuseline_kernels.manifest import kernel_build
from fuseline_planner.contract.digest import digest


def target_key(backend: Backend, threads: int, *, source_on_cpu: bool = False) -> str:
    target = (backend.name, backend.hardware, backend.mode, threads, source_on_cpu)
    return digest(target, _ort_versions(), kernel_build(), _planner_build())


@cache
def _ort_versions() -> list[tuple[str, str]]:
    """From the metadata, because the import is slow and the HTTP process must do without it."""
    return [
        (name, found.version)
        for name in ("onnxruntime", "onnxruntime-gpu")
        for found in metadata.distributions(name=name)
    ]


@cache
def _planner_build() -> str:
    """Another planner may number or lower the same graph's partitions differently."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
