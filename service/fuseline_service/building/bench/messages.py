"""What `fuseline bench` says to its child, and what that answers."""

from fuseline_service.building.messages import BuildJob
from fuseline_service.processes.frames import Message


class BenchJob(Message, frozen=True):
    build: BuildJob
    shapes: list[dict[str, list[int]]]  # one case each, by input


class ReferencesReady(Message, frozen=True):
    """The source has answered each case. The child now waits for `BuildResult`."""


class BenchResult(Message, frozen=True):
    comparison: str  # JSON
