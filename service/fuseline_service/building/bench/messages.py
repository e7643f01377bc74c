"""What `fuseline bench` says to its child, and what that answers."""

from fuseline_service.building.messages import Build
from fuseline_service.processes.frames import Message


class Bench(Message, frozen=True):
    build: Build
    shapes: list[dict[str, list[int]]]  # one case each, by input


class Prepared(Message, frozen=True):
    """The source has answered each case. The child now waits for `Built`."""


class Compared(Message, frozen=True):
    comparison: str  # JSON
