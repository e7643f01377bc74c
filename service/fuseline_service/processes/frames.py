"""What crosses a process boundary: a typed MessagePack header, then raw buffers. No pickles."""

import logging
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import numpy as np

from fuseline_service.errors import ServiceError

log = logging.getLogger(__name__)

PREFIX = struct.Struct("<Q")  # the length of the rest of the frame
_HEADER = struct.Struct("<Q")  # the length of the header: the message, and its buffers' sizes
_ALIGNMENT = 16  # so that a buffer can be used in place as an array of any type
_SMALL = 1 << 16  # under this, one copy and one write beat several writes


class Message(msgspec.Struct, tag=True, frozen=True):
    pass


class Stage(Message, frozen=True):
    """How far a job has come, in words."""

    name: str


class Failed(Message, frozen=True):
    """An error in a child, which the service raises as its own."""

    code: str
    message: str

    @classmethod
    def of(cls, error: Exception) -> "Failed":
        told = ServiceError.of(error)
        if told.status == 500:
            log.error("unexpected error", exc_info=error)
        return cls(told.code, str(told))

    def error(self) -> ServiceError:
        return ServiceError(self.code, self.message)


M = TypeVar("M")


class Frame(NamedTuple, Generic[M]):
    message: M
    buffers: list[memoryview]


def encode(message: Message, buffers: Sequence[memoryview] = ()) -> list[bytes | memoryview]:
    header = msgspec.msgpack.encode((message, [*map(len, buffers)]))
    pieces: list[bytes | memoryview] = [_HEADER.pack(len(header)), header]
    length = _HEADER.size + len(header)
    for buffer in buffers:
        padding = -length % _ALIGNMENT
        pieces += bytes(padding), buffer
        length += padding + len(buffer)
    pieces.insert(0, PREFIX.pack(length))
    return [b"".join(pieces)] if length < _SMALL else pieces


def allocate(length: int) -> memoryview:
    """Room to receive into. NumPy does not clear it first, and asks for huge pages."""
    return memoryview(bytearray(length)) if length < _SMALL else np.empty(length, np.uint8).data


def decode(view: memoryview, expected: Any) -> Frame[Any]:
    """`view` is a frame without its prefix; the buffers are parts of it."""
    end = _HEADER.size + _HEADER.unpack_from(view)[0]
    message, sizes = _decoder(expected).decode(view[_HEADER.size : end])
    buffers = []
    for size in sizes:
        start = end + -end % _ALIGNMENT
        end = start + size
        buffers.append(view[start:end])
    return Frame(message, buffers)


@cache
def _decoder(expected: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(tuple[expected, list[int]])
