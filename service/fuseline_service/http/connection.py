"""Uvicorn's connection, with limits on header size and on slow readers, and a lingering close."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fuseline_service.api.pace import Pace

_SMALL = 1 << 16
_MAX_HEAD_BYTES = 1 << 20  # several reads, since a read that begins a head may end a body
_PROBE_SECONDS = 0.1
_LINGER_SECONDS = 10
_START_OF_ANY_RESPONSE = b"HTTP/1.1 "


class Connection(HttpToolsProtocol):
    _head_bytes = 0
    _half_closed = False
    _reader_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._socket_transport = transport
        self._pairing = _Pairing(transport, self._close)
        super().connection_made(cast(asyncio.Transport, self._pairing))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._pairing.on_close = self._socket_transport.close  # leaves no cycle for the collector

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # Uvicorn collects a head of any length, and notes the method when it has ended.
        in_head = self.scope is not None and "method" not in self.scope
        self._head_bytes = self._head_bytes + len(data) if in_head else 0
        if self._head_bytes > _MAX_HEAD_BYTES:
            self.send_400_response("The request's address and headers are longer than 1 MiB.")

    def eof_received(self) -> bool:  # type: ignore[override]
        """Stay open if a whole request waits for its answer."""
        if self.cycle is None or self.cycle.more_body or self.cycle.response_complete:
            return False
        self.cycle.keep_alive = False
        if not self._half_closed:
            self._half_closed = True
            self.loop.call_later(_PROBE_SECONDS, self._probe)
        return True

    def _probe(self) -> None:
        """A client that has left looks like one that half-closed, until it is sent something."""
        if self.transport.is_closing() or self.cycle.response_started:
            return
        if self.transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.transport.abort()
            return
        if not self.pipeline and not self.cycle.waiting_for_100_continue:
            self._pairing.send_early(_START_OF_ANY_RESPONSE)
        self.loop.call_later(_PROBE_SECONDS, self._probe)

    def pause_writing(self) -> None:
        super().pause_writing()
        pace = Pace(self.app_state["settings"].max_transfer_seconds)
        self._watch_reader(pace, self.transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._reader_timer:
            self._reader_timer.cancel()

    def _watch_reader(self, pace: Pace, unsent_before: int) -> None:
        if self.transport.is_closing():
            return
        unsent = self.transport.get_write_buffer_size()
        pace.note(max(unsent_before - unsent, 0), pace.interval)
        if pace.too_slow:
            self.transport.abort()
        else:
            later = self.loop.call_later
            self._reader_timer = later(pace.interval, self._watch_reader, pace, unsent)

    def _close(self) -> None:
        """Closing on a body that still arrives resets the connection, and loses the refusal."""
        cycle, transport = self.cycle, self._socket_transport
        refused_early = cycle and cycle.response_complete and cycle.more_body
        if refused_early and not cycle.keep_alive and not transport.is_closing():
            transport.write_eof()
            self.loop.call_later(_LINGER_SECONDS, transport.close)
        else:
            transport.close()


class _Pairing:
    """A transport that holds a small write until the next one, or the event loop's next turn.

    Sent apart, a head and a body would wake the client twice.
    """

    def __init__(self, transport: asyncio.Transport, on_close: Callable[[], None]) -> None:
        self._transport = transport
        self.on_close = on_close
        self._call_soon = asyncio.get_running_loop().call_soon
        self._held = b""
        self._sent_early = 0
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def send_early(self, start: bytes) -> None:
        """Send the start of the next write now, once."""
        if not self._sent_early:
            self.write(start)
            self._sent_early = len(start)

    def write(self, data: bytes | memoryview) -> None:
        if self._sent_early:
            data, self._sent_early = data[self._sent_early :], 0
        if len(data) >= _SMALL:
            self._flush()
            if not self._transport.is_closing():
                self._transport.write(data)
        elif self._held:
            self._held += data
            self._flush()
        else:
            self._held = bytes(data)
            self._call_soon(self._flush)

    def close(self) -> None:
        self._flush()
        self.on_close()

    def _flush(self) -> None:
        held, self._held = self._held, b""
        if held and not self._transport.is_closing():
            self._transport.write(held)
