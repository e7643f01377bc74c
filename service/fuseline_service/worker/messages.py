"""What the service says to a worker, and what it answers. Tensors follow as raw buffers."""

from enum import IntEnum

from fuseline_planner.contract.graph_events import GraphEvent
from fuseline_service.processes.frames import Message
from fuseline_service.tensors.raw_codec import TensorHeader
from fuseline_service.worker.step_messages import Capability


class Exit(IntEnum):
    """The statuses with which a worker ends itself."""

    TOO_LARGE = 80  # its resident memory passed `Load.max_bytes`
    DEVICE_LOST = 81  # only a new process gets a working CUDA context


class Load(Message, frozen=True):
    built: str
    # The source model is checked out of the store, into `source`, only if a request needs it.
    store: str
    upload: str
    source: str
    threads: int
    device: int
    abandoned: str  # the file of `AbandonedRuns`
    warm_up: list[TensorHeader]  # the inputs of a first run, where the upload has no sample
    max_bytes: int
    max_response_bytes: int
    link_source: bool = False  # or else it is copied
    our_kernels: bool = True  # or else the source model serves
    max_device_bytes: int = 0  # 0 is no limit


class Loaded(Message, frozen=True):
    warm_up: str  # how the first run went, for the log
    generation: Capability | None = None


class NoDeviceRoom(Message, frozen=True):
    """The answer to `Load` while others hold too much of the card."""

    missing: int  # bytes, at least


class Rest(Message, frozen=True):
    """No run has come for a while, so give back what the last ones left. It has no answer."""


class Run(Message, frozen=True):
    ticket: int
    inputs: list[TensorHeader]
    outputs: list[str]
    deadline: float  # by time.monotonic, which all processes of a machine share
    fall_back: bool  # whether the source model may serve it


class InvalidRows(Message, frozen=True):
    """The run failed because of these rows of an input."""

    message: str
    rows: list[int]  # those at fault; none if it is their length


class RunResult(Message, frozen=True):
    tensors: list[TensorHeader]
    collections: dict[str, bytes]  # sequences and maps, as JSON
    seconds: float
    fallback: str | None  # why the source model served it
    graph_events: tuple[GraphEvent, ...] = ()  # since the last result
