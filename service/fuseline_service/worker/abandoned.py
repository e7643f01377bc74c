"""How a worker learns that nobody waits for a run, though it reads no message while it runs."""

import os
import struct

_TICKET = struct.Struct("<Q")
_SLOTS = 2  # a worker has one run in progress, and at most one more waiting


class AbandonedRuns:
    """A file of a few bytes that the service writes and the worker reads. Tickets count from 1."""

    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    def reserve(self) -> None:
        """Allocates the file now, so that `add` can't fail if the disk fills up later."""
        os.pwrite(self._file, bytes(_SLOTS * _TICKET.size), 0)

    def add(self, ticket: int) -> None:
        os.pwrite(self._file, _TICKET.pack(ticket), ticket % _SLOTS * _TICKET.size)

    def __contains__(self, ticket: int) -> bool:
        found = os.pread(self._file, _TICKET.size, ticket % _SLOTS * _TICKET.size)
        return found == _TICKET.pack(ticket)

    def close(self) -> None:
        os.close(self._file)
