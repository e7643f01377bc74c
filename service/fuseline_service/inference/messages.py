"""What the service says to a worker, and what it answers. Tensors follow as raw buffers."""

from fuseline_service.inference.raw_tensors import Layout
from fuseline_service.processes.frames import Message


class Load(Message, frozen=True):
    built: str
    # The source model is checked out of the store, into `source`, only if a request needs it.
    store: str
    upload: str
    source: str
    threads: int
    device: int
    abandoned: str  # the file of `AbandonedRuns`
    warm_up: list[Layout]  # the inputs of a first run, where the upload has no sample


class Loaded(Message, frozen=True):
    warm_up: str  # how the first run went, for the log


class Run(Message, frozen=True):
    ticket: int
    inputs: list[Layout]
    outputs: list[str]
    deadline: float  # by time.monotonic, which all processes of a machine share
    fall_back: bool  # whether the source model may serve it


class Ran(Message, frozen=True):
    tensors: list[Layout]
    collections: dict[str, bytes]  # sequences and maps, as JSON
    seconds: float
    fallback: str | None  # why the source model served it
