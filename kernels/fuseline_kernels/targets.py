"""Finds the back end for a target's name."""

import re

from fuseline_kernels.backend import Backend
from fuseline_kernels.cpu.backend import CpuBackend
from fuseline_kernels.support import Unavailable


def select(name: str, *, staged: bool = False) -> Backend:
    """`name` is "cpu", "cuda", "cuda:N" or "sm_NN", which needs no GPU. Raises `Unavailable`."""
    if name == "cpu":
        return CpuBackend()
    found = re.fullmatch(r"cuda(?::(?P<index>[0-9]+))?|sm_(?P<capability>[0-9]{2,3})", name)
    if not found:
        raise Unavailable(f"There is no target {name!r}; use cpu, cuda, cuda:N or sm_NN.")

    from fuseline_kernels.cuda import backend  # late, because only CUDA targets need Triton

    if found["capability"]:
        return backend.offline(int(found["capability"]))
    return backend.open_device(int(found["index"] or 0), staged=staged)
