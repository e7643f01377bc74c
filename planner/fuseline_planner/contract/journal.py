"""Records each kernel before it is launched, so that a build that crashed can go on without it.

The file has a line for each launch that began and did not end. It is removed when that ends.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fuseline_planner.contract.errors import DeviceLost

_RUNNING, _CRASHED = "running ", "crashed "


def interrupted(path: Path) -> bool:
    """Whether the last build ended inside one of our kernels, so that another is worth starting."""
    return path.exists() and any(
        line.startswith(_RUNNING) for line in path.read_text().splitlines()
    )


class Journal:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        lines = path.read_text().splitlines() if path and path.exists() else []
        self._crashed = {line.partition(" ")[2] for line in lines}
        if path:
            path.write_text("".join(f"{_CRASHED}{key}\n" for key in self._crashed))

    def crashed(self, key: str) -> bool:
        return key in self._crashed

    @contextmanager
    def running(self, key: str) -> Iterator[None]:
        if self._path is None:
            yield
            return
        size = self._path.stat().st_size
        with self._path.open("a") as stream:
            stream.write(f"{_RUNNING}{key}\n")
        try:
            yield
        except DeviceLost:
            raise
        except BaseException:
            os.truncate(self._path, size)
            raise
        os.truncate(self._path, size)
