"""The service's end of a child process."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, NoReturn

import psutil

from fuseline_service.processes import frames
from fuseline_service.threads import to_thread_shielded

_INBOX_BYTES = 1 << 15
# NumPy's BLAS threads spin for 2**28 cycles after its import and after each product, on cores
# that the models need. This makes it 2**20.
_DEFAULTS = {"OPENBLAS_THREAD_TIMEOUT": "20"}


class ChildLost(Exception):
    """The child ended without an answer."""


class _Receiver(asyncio.BufferedProtocol):
    """Takes a small frame in one read, and the rest of a large one straight into its own buffer."""

    def __init__(self) -> None:
        self.bodies: asyncio.Queue[memoryview | None] = asyncio.Queue()
        self.deliver: Callable[[memoryview], None] = self.bodies.put_nowait
        self.lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._inbox = self._buffer = frames.allocate(_INBOX_BYTES)
        self._filled = 0

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        self._filled += nbytes
        if self._buffer is self._inbox:
            self._empty_inbox()
        elif self._filled == len(self._buffer):
            body, self._buffer, self._filled = self._buffer, self._inbox, 0
            self.deliver(body)

    def _empty_inbox(self) -> None:
        rest = self._inbox[: self._filled]
        while len(rest) >= frames.PREFIX.size:
            body = frames.allocate(frames.PREFIX.unpack_from(rest)[0])
            here = rest[frames.PREFIX.size : frames.PREFIX.size + len(body)]
            body[: len(here)] = here
            if len(here) < len(body):
                self._buffer, self._filled = body, len(here)
                return
            self.deliver(body)
            rest = rest[frames.PREFIX.size + len(body) :]
        self._inbox[: len(rest)], self._filled = rest, len(rest)

    def connection_lost(self, exc: Exception | None) -> None:
        self.bodies.put_nowait(None)
        self.lost.set_result(None)


class Child:
    def __init__(
        self, process: subprocess.Popen[bytes], transport: asyncio.Transport, receiver: _Receiver
    ) -> None:
        self._process = process
        self._transport = transport
        self._receiver = receiver
        self.lost = receiver.lost
        self.pid = process.pid

    def send(self, message: frames.Message, buffers: Sequence[memoryview] = ()) -> None:
        """Does nothing if the child is lost; `receive` then raises `ChildLost`."""
        if not self._transport.is_closing():
            for piece in frames.encode(message, buffers):
                self._transport.write(piece)

    async def receive(self, expected: Any) -> frames.Frame[Any]:
        """`expected` is a message type, or a union of them."""
        body = await self._receiver.bodies.get()
        if body is None:
            raise ChildLost
        return frames.decode(body, expected)

    async def forward(self, expected: Any, take: Callable[[frames.Frame[Any]], None]) -> NoReturn:
        """Hand on each frame as it is read, with no task to wake, until the child is lost."""
        receiver = self._receiver
        receiver.deliver = lambda body: take(frames.decode(body, expected))
        try:
            while True:  # frames that were already queued, and the end of the connection
                take(await self.receive(expected))
        finally:
            receiver.deliver = receiver.bodies.put_nowait

    def resident_bytes(self) -> int:
        """The resident memory of the child and its descendants."""
        total = 0
        with suppress(psutil.Error):
            child = psutil.Process(self._process.pid)
            for member in (child, *child.children(recursive=True)):
                total += member.memory_info().rss
        return total

    async def ending(self) -> str:
        """How a lost child ended: a signal's name, or its exit status."""
        with suppress(subprocess.TimeoutExpired):
            status = await asyncio.to_thread(self._process.wait, 2)
            with suppress(ValueError):
                return signal.Signals(-status).name
            return f"exit status {status}"
        return "a closed connection"


@asynccontextmanager
async def spawn(module: str, environment: Mapping[str, str] = {}) -> AsyncIterator[Child]:
    """Run a module in a fresh interpreter, which is killed with its descendants on the way out."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            stdin=subprocess.PIPE,  # never written: the child takes its closing as our death
            stdout=sys.__stderr__,  # standard output may be promised to `--json`
            pass_fds=[theirs.fileno()],
            env={**_DEFAULTS, **os.environ, **environment},
            start_new_session=True,
        )
    transport = None
    try:
        loop = asyncio.get_running_loop()
        transport, receiver = await loop.create_unix_connection(_Receiver, sock=ours)
        yield Child(process, transport, receiver)
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        assert process.stdin
        process.stdin.close()
        if transport is None:
            ours.close()
        else:
            transport.abort()
        await to_thread_shielded(process.wait)
