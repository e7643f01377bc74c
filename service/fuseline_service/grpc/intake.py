"""Takes messages in within the budget of bytes in flight.

gRPC tells a message's size only once it has all of it. So few are read at a time, and each is
counted before it is parsed.
"""

import asyncio
from typing import Any

from google.protobuf.message import DecodeError
from grpc.aio import ServicerContext

from fuseline_service.api.budget import BINARY_WEIGHT, JSON_WEIGHT, SMALL_BYTES, Share
from fuseline_service.errors import ServiceError
from fuseline_service.overdue import overdue
from fuseline_service.protocol.messages import Proto
from fuseline_service.settings import Settings

_READS_AT_ONCE = 32
_TURN_SECONDS = 1  # after which a slow client's read goes on, but no longer holds up others
_MAX_FIELDS = 1 << 16  # at the top of a message, where each becomes an object
_RAW_INPUT_CONTENTS = 7 << 3 | 2  # the tag of that field of an inference request
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


class Intake:
    def __init__(self, limits: Settings) -> None:
        self._turns = asyncio.Semaphore(_READS_AT_ONCE)
        self._max_waiting_bytes = limits.max_inflight_bytes
        # gRPC does not tell how a read is going, so each gets the time of the largest message.
        self._read_seconds = limits.max_transfer_seconds * max(limits.max_request_bytes / 2**20, 1)
        self._waiting_bytes = 0  # of messages that have been read, and wait for room in the budget

    async def read_only_message(self, context: ServicerContext[bytes, bytes]) -> bytes:
        await self._turns.acquire()
        has_turn = True

        def end_turn() -> None:
            nonlocal has_turn
            if has_turn:
                has_turn = False
                self._turns.release()

        def start_timers() -> None:
            loop = asyncio.get_running_loop()
            loop.call_later(_TURN_SECONDS, end_turn)
            limit.reschedule(loop.time() + self._read_seconds)

        try:
            async with asyncio.timeout(None) as limit:
                overdue.add(start_timers)
                data = await context.read()
        except TimeoutError:
            raise ServiceError(
                "request_timeout",
                f"the request's message did not arrive in {self._read_seconds:g} s; send it faster,"
                " or raise FUSELINE_MAX_TRANSFER_SECONDS",
            ) from None
        finally:
            overdue.discard(start_timers)
            end_turn()
        if not isinstance(data, bytes):
            # gRPC has answered by itself if that is because the message was too large.
            raise ServiceError("invalid_request", "the call has no request message")
        return data

    async def parse(self, kind: Any, data: bytes, share: Share) -> Proto:
        try:
            if len(data) > SMALL_BYTES:
                raw = _raw_bytes(data)
                await self._admit(
                    raw * BINARY_WEIGHT + (len(data) - raw) * JSON_WEIGHT, data, share
                )
            return kind.FromString(data)
        except (DecodeError, IndexError):
            message = f"the request is not a {kind.DESCRIPTOR.name}"
            raise ServiceError("invalid_request", message) from None

    async def _admit(self, size: int, data: bytes, share: Share) -> None:
        may_wait = self._waiting_bytes < self._max_waiting_bytes
        self._waiting_bytes += len(data)
        try:
            await share.grow_to(size, wait=may_wait)
        finally:
            self._waiting_bytes -= len(data)


def _raw_bytes(data: bytes) -> int:
    """Count the bytes of raw tensors. Other bytes may grow many times over when parsed."""
    at = raw = 0
    for _ in range(_MAX_FIELDS):
        if at >= len(data):
            return min(raw, len(data))
        tag, at = _varint(data, at)
        if tag & 7 in _FIXED_BYTES:
            at += _FIXED_BYTES[tag & 7]
            continue
        value, at = _varint(data, at)
        if tag & 7 == 2:  # the value is a length
            at += value
            raw += value * (tag == _RAW_INPUT_CONTENTS)
    raise ServiceError("request_too_large", f"the request has over {_MAX_FIELDS:,} fields")


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for count in range(10):
        value |= (data[start + count] & 0x7F) << 7 * count
        if data[start + count] < 0x80:
            return value, start + count + 1
    raise DecodeError
