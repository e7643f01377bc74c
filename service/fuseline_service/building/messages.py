"""What the service says to its probe and build processes, and what they answer."""

from pathlib import Path
from typing import Literal

from fuseline_planner.contract.limits import UNLIMITED, Limits
from fuseline_service.processes.frames import Message


class ProbeJob(Message, frozen=True):
    device: str
    threads: int


class DeviceInfo(Message, frozen=True):
    name: str  # "cpu" or "cuda:N"
    kind: Literal["cpu", "cuda"]
    index: int
    hardware: str
    target_key: str  # changes whenever a built model would no longer suit this machine
    reason: str


class BuildJob(Message, frozen=True):
    model: str
    samples: list[str]
    output: str
    journal: str  # names the kernel in flight, and outlives a crash
    target: str
    options: str  # JSON
    threads: int
    files: dict[str, str] = {}  # noqa: RUF012 (the companions; msgspec copies the default)
    store: str | None = None  # where the plan cache is
    refresh: bool = False
    write_graph: bool = False  # also write the semantic graph, as graph.txt
    limits: Limits = UNLIMITED

    @property
    def companions(self) -> dict[str, Path]:
        return {name: Path(path) for name, path in self.files.items()}


class BuildResult(Message, frozen=True):
    plan: str  # JSON
    signature: str  # JSON
    plan_cached: bool
    linkable: bool  # as in `BuiltModel`
