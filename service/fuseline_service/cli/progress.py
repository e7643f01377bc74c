"""A line on standard error that says how far a command has come, if that is a terminal."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from rich.console import Console
from rich.filesize import decimal
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from fuseline_service.logs import printable


class Status:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._task = progress.add_task("starting", total=None)

    def stage(self, name: str) -> None:
        self._progress.update(self._task, description=printable(name), refresh=True)

    def sent(self, done: int, total: int) -> None:
        text = f"sending {decimal(total)}: {done / total:.0%}"
        self._progress.update(self._task, description=text, refresh=done == total)


@contextmanager
def status_line() -> Iterator[Status]:
    with _log_held_back() as stderr:
        progress = Progress(
            SpinnerColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=Console(file=stderr),
            refresh_per_second=4,  # seldom, since kernels are being timed on the same cores
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not stderr.isatty(),
        )
        with progress:
            yield Status(progress)


@contextmanager
def _log_held_back() -> Iterator[TextIO]:
    """Buffers standard error and prints it escaped, since libraries log a model's names raw."""
    with (
        os.fdopen(os.dup(2), "w", errors="backslashreplace") as stderr,
        tempfile.TemporaryFile("w+", errors="replace") as log,
    ):
        os.dup2(log.fileno(), 2)
        try:
            yield stderr
        finally:
            os.dup2(stderr.fileno(), 2)
            log.seek(0)
            for line in log:
                print(printable(line.rstrip("\n")), file=sys.stderr)
