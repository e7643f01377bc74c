"""The cores, memory and descriptors that this process may use; a container has its own limits."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_ROOT = Path("/")
_MANY_DESCRIPTORS = 1 << 20


def cores(root: Path = _ROOT) -> int:
    """Threads past a CPU quota only spend it sooner, and then all wait for the next period."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    for group in _groups(root, "cpu"):
        quota = _numbers(group, "cpu.max") or _numbers(
            group, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        )
        if len(quota) == 2:
            counts.append(max(math.floor(quota[0] / quota[1]), 1))
    return min(counts)


def memory_bytes(root: Path = _ROOT) -> int:
    sizes = [psutil.virtual_memory().total]
    for group in _groups(root, "memory"):
        sizes += _numbers(group, "memory.max", "memory.limit_in_bytes")
    return min(sizes)


def raise_descriptor_limit() -> None:
    """The usual soft limit of 1,024 is for programs that call select(), and this one does not."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MANY_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MANY_DESCRIPTORS)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # the kernel may allow fewer than the hard limit says
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of our control group and of those above it, in either version of cgroups."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                for level in (group, *group.parents):
                    yield root / "sys/fs/cgroup" / controllers / level


def _numbers(group: Path, *files: str) -> list[int]:
    """Where there is no limit, a file says "max" or -1."""
    words = []
    for name in files:
        with suppress(OSError):
            words += (group / name).read_text().split()
    return [int(word) for word in words if word.isdecimal()]
