"""Uvicorn's connection, with a limit on a request's head, and a small response in one packet."""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_SMALL = 1 << 16
_MAX_HEAD_BYTES = 1 << 20  # several reads, since a read that begins a head may end a body


class Connection(HttpToolsProtocol):
    _head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _Pairing(transport)))

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # Uvicorn collects a head of any length, and notes the method when it has ended.
        in_head = self.scope is not None and "method" not in self.scope
        self._head_bytes = self._head_bytes + len(data) if in_head else 0
        if self._head_bytes > _MAX_HEAD_BYTES:
            self.send_400_response("The request's address and headers are longer than 1 MiB.")


class _Pairing:
    """A transport that holds a small write until the next one, or the event loop's next turn.

    Sent apart, a head and a body wake the client twice: a tenth of a short round trip.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._call_soon = asyncio.get_running_loop().call_soon
        self._held = b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes | memoryview) -> None:
        if len(data) >= _SMALL:
            self._flush()
            self._transport.write(data)
        elif self._held:
            self._held += data
            self._flush()
        else:
            self._held = bytes(data)
            self._call_soon(self._flush)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        held, self._held = self._held, b""
        if held and not self._transport.is_closing():
            self._transport.write(held)
