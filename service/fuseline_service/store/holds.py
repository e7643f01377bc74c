"""What this process is using, which a sweep must spare whatever the records say."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Holds:
    def __init__(self) -> None:
        self.sweeping = threading.Lock()
        self.everything = False  # while it is not yet known what a model repository needs
        self._uploads: list[str] = []
        self._checked_out: dict[Path, str] = {}

    @contextmanager
    def upload(self, digest: str) -> Iterator[None]:
        """Spares its files and built models from sweeps that start later. It never blocks."""
        self._uploads.append(digest)
        try:
            yield
        finally:
            self._uploads.remove(digest)

    def entry(self, entry: str, folder: Path) -> None:
        """Spares a built model for as long as `folder` exists, which is a worker's lifetime."""
        folder.mkdir(exist_ok=True)
        with self.sweeping:
            self._forget_ended()
            self._checked_out[folder] = entry

    def current(self) -> tuple[set[str], set[str]]:
        """The uploads and the built models in use. The caller must hold the lock `sweeping`."""
        self._forget_ended()
        return set(self._uploads), set(self._checked_out.values())

    def _forget_ended(self) -> None:
        self._checked_out = {at: entry for at, entry in self._checked_out.items() if at.exists()}
