"""A child process's end of its connection to the service."""

import fcntl
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fuseline_service.logs import start_log
from fuseline_service.processes import frames


class Parent:
    """Make it first thing in a child: from then on, the child dies when the service does."""

    def __init__(self) -> None:
        _die_with_parent()
        start_log()
        # When memory runs out, Linux ends this process before the one that holds every connection.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        self._socket = socket.socket(fileno=int(sys.argv[1]))
        self._socket.set_inheritable(False)
        self._reader = os.fdopen(self._socket.fileno(), "rb", closefd=False)

    def send(self, message: frames.Message, buffers: Sequence[memoryview] = ()) -> None:
        for piece in frames.encode(message, buffers):
            self._socket.sendall(piece)

    def receive(self, expected: Any) -> frames.Frame[Any]:
        (length,) = frames.PREFIX.unpack(self._read(frames.PREFIX.size))
        return frames.decode(self._read(length), expected)

    def has_message(self) -> bool:
        """Whether a message has begun to arrive."""
        os.set_blocking(self._socket.fileno(), False)
        try:
            return bool(self._reader.peek(1))
        finally:
            os.set_blocking(self._socket.fileno(), True)

    def report_stage(self, name: str) -> None:
        self.send(frames.Stage(name))

    def do_job(self, expected: Any, work: Callable[[Any], frames.Message]) -> None:
        """Receive the job that `start_job` sends, and send back its result or its error."""
        try:
            self.send(work(self.receive(expected).message))
        except Exception as error:
            self.send(frames.Failed.of(error))

    def _read(self, length: int) -> memoryview:
        buffer = frames.allocate(length)
        if self._reader.readinto(buffer) < length:
            raise SystemExit
        return buffer


def _die_with_parent() -> None:
    """Standard input is a pipe that closes when the parent ends, however it ends."""
    # On Linux the kernel then kills our whole process group, even one that is stopped, or whose
    # native code holds the interpreter's lock.
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(0, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)

    # The thread is for other systems, and for a parent that was gone before the lines above.
    def watch() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
