"""The cores and the memory that this process may use, which in a container are not the host's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_ROOT = Path("/")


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
