"""What the doctor and its child say to each other."""

from typing import Literal, TypeAlias

from fuseline_service.processes.frames import Message

# "missing" is a thing that only a GPU needs; "failed" is a thing that is there and does not work.
CheckStatus: TypeAlias = Literal["ok", "missing", "failed"]


class DoctorJob(Message, frozen=True):
    device: str
    known: dict[str, CheckStatus]  # what an earlier child found, before a check ended it


class CheckStarted(Message, frozen=True):
    name: str
    remedy: str  # if the check never ends


class Finding(Message, frozen=True):
    name: str
    status: CheckStatus
    detail: str
    remedy: str | None = None


class ChecksFinished(Message, frozen=True):
    pass
