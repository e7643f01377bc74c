"""The data directory: the store or its mirror, and scratch folders that end with the service."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fuseline_service.errors import ServiceError
from fuseline_service.store.folder import Folder, naming_a_full_disk
from fuseline_service.store.format import has_format
from fuseline_service.store.location import Location
from fuseline_service.store.shared import SharedStore
from fuseline_service.store.store import Store
from fuseline_service.threads import to_thread_shielded

_PREFIX = "fuseline-"


class DataDir:
    """Locks the directory for the life of the process, and clears what a crash left there.

    With `shared`, the URL or folder that replicas share, `store` is only a mirror of that.
    """

    def __init__(self, root: Path, shared: str | None = None) -> None:
        self._scratch = root / "scratch"
        location = Location.parse(shared, root) if shared else None
        objects = Folder(root / (f"mirror/{_PREFIX}{location.key}" if location else "store"))
        try:
            root.mkdir(parents=True, exist_ok=True)
            fcntl.flock(os.open(root, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
            has_format(objects)
            debris = {*self._scratch.glob(f"{_PREFIX}*"), *root.glob(f"mirror/{_PREFIX}*")}
            for folder in debris - {objects.root}:
                shutil.rmtree(folder, ignore_errors=True)
            objects.discard_partial_writes()
            self._scratch.mkdir(exist_ok=True)
            self.store = Store(objects, mirror=location is not None)
            self.shared = SharedStore(location, self.store) if location else None
        except OSError as error:
            taken = isinstance(error, BlockingIOError)
            cause = "another service is using it" if taken else error.strerror
            raise ServiceError(
                "invalid_setting", f"can't keep data in {root}: {cause}; give another --data-dir"
            ) from None

    @asynccontextmanager
    async def scratch(self) -> AsyncIterator[Path]:
        with naming_a_full_disk():
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=self._scratch))
            try:
                yield folder
            finally:
                await to_thread_shielded(shutil.rmtree, folder, ignore_errors=True)
