"""The service's end of the sequences that one worker generates."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import TypeAlias

from msgspec.structs import replace

from fuseline_service.errors import ServiceError
from fuseline_service.processes.frames import Message
from fuseline_service.worker.step_messages import Cancel, Capability, Generate, Stepped, Token

Event: TypeAlias = tuple[int, Token] | ServiceError  # with the number of the order that it is for


class Streams:
    def __init__(self, capability: Capability, send: Callable[[Message], None]) -> None:
        self.capability, self.cache = capability, capability.cache
        self.heard_at = time.monotonic()  # when the worker last stepped, or was idle
        self.on_step: Callable[[Stepped], None] = lambda stepped: None
        self._send, self._numbers = send, count(1)
        self._open: dict[int, tuple[asyncio.Queue[Event], int]] = {}
        self._unanswered: set[int] = set()

    def __len__(self) -> int:
        return len(self._open)

    @property
    def waiting(self) -> int:
        """How many have no token yet."""
        return len(self._unanswered)

    @contextmanager
    def start(self, orders: Sequence[Generate]) -> Iterator["Running"]:
        """Those that have not ended when the block does are cancelled."""
        if not self._open:
            self.heard_at = time.monotonic()
        running = Running(self, [next(self._numbers) for _ in orders])
        try:
            for place, (stream, order) in enumerate(zip(running.streams, orders, strict=True)):
                self._open[stream] = running.events, place
                self._unanswered.add(stream)
                self._send(replace(order, stream=stream))
            yield running
        finally:
            for stream in running.streams:
                self.cancel(stream)

    def cancel(self, stream: int) -> None:
        self._unanswered.discard(stream)
        if self._open.pop(stream, None):
            self._send(Cancel(stream))

    def take(self, stepped: Stepped) -> None:
        self.cache, self.heard_at = stepped.cache, time.monotonic()
        for token in stepped.tokens:
            if token.stream in self._open:
                events, place = self._open[token.stream]
                events.put_nowait((place, token))
                self._unanswered.discard(token.stream)
                if token.finish:
                    del self._open[token.stream]
        for stream, failure in stepped.failures.items():
            self._fail(stream, failure.error())
        self.on_step(stepped)

    def fail_all(self, error: ServiceError) -> None:
        for stream in list(self._open):
            self._fail(stream, ServiceError(error.code, str(error)))

    def _fail(self, stream: int, error: ServiceError) -> None:
        self._unanswered.discard(stream)
        if found := self._open.pop(stream, None):
            found[0].put_nowait(error)


class Running:
    """The streams of one request."""

    def __init__(self, owner: Streams, streams: list[int]) -> None:
        self._owner, self.streams = owner, streams
        self.events = asyncio.Queue[Event]()

    @property
    def seconds_since_step(self) -> float:
        return time.monotonic() - self._owner.heard_at

    async def next_token(self) -> tuple[int, Token]:
        """Returns the index of its `Generate` message too. Raises if any stream has failed."""
        if isinstance(event := await self.events.get(), ServiceError):
            raise event
        return event

    def stop(self, place: int) -> None:
        self._owner.cancel(self.streams[place])
