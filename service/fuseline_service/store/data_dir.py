"""The data directory: the store, and scratch folders that last no longer than the service."""

import asyncio
import fcntl
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fuseline_service.errors import ServiceError
from fuseline_service.store.folder import Folder
from fuseline_service.store.store import Store

_PREFIX = "fuseline-"


class DataDir:
    """Locks the directory for the life of the process, and clears what a crash left there."""

    def __init__(self, root: Path) -> None:
        self._scratch = root / "scratch"
        try:
            root.mkdir(parents=True, exist_ok=True)
            fcntl.flock(os.open(root, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.store = Store(Folder(root / "store"))
            self._scratch.mkdir(exist_ok=True)
        except OSError as error:
            taken = isinstance(error, BlockingIOError)
            cause = "another service is using it" if taken else error.strerror
            raise ServiceError(
                "invalid_setting", f"can't keep data in {root}: {cause}; give another --data-dir"
            ) from None
        for debris in self._scratch.glob(f"{_PREFIX}*"):
            shutil.rmtree(debris, ignore_errors=True)
        self.store.objects.discard_partial_writes()
        self.store.sweep()

    @asynccontextmanager
    async def scratch(self) -> AsyncIterator[Path]:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=self._scratch))
        try:
            yield folder
        finally:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
