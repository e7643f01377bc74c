"""A folder that behaves as an object store: whole objects, atomic and conditional writes."""

import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from fuseline_service.errors import ServiceError, is_full
from fuseline_service.store.objects import StoreUnavailable, side_by_side

_LOCK_SECONDS = 30
_RESERVE_BYTES = 1 << 18
_ABANDONED_SECONDS = 24 * 3600


@contextmanager
def naming_a_full_disk() -> Iterator[None]:
    """Raises a `ServiceError` for a full disk. The server treats any other exception as a bug."""
    try:
        yield
    except OSError as error:
        if is_full(error):
            raise ServiceError.of(error) from error
        raise


class Folder:
    """`writer` names one of several machines that share the folder."""

    def __init__(self, root: Path, writer: str = "") -> None:
        self.root = root
        self._partial = root / "partial" / writer
        # What replicas share must not suffer from damage to the copy that one of them has.
        self._take = shutil.copyfile if writer else _link_or_copy

    def get(self, key: str) -> bytes | None:
        try:
            return (self.root / key).read_bytes()
        except FileNotFoundError:
            return None

    def get_all(self, prefix: str) -> dict[str, bytes]:
        return {key: found for key in self.keys(prefix) if (found := self.get(key)) is not None}

    def get_file(self, key: str, path: Path, *, link: bool = False) -> None:
        """Raises FileNotFoundError. With `link`, `path` may share the object's bytes on disk."""
        path.unlink(missing_ok=True)  # it may be a link to this very object
        (_link_or_copy if link else shutil.copyfile)(self.root / key, path)

    def keys(self, prefix: str) -> list[str]:
        return sorted(
            Path(folder, name).relative_to(self.root).as_posix()
            for folder, _, names in os.walk(self.root / prefix, onerror=_raise_unless_absent)
            for name in names
        )

    def top_level(self) -> list[str]:
        try:
            return sorted(path.name for path in self.root.iterdir())
        except FileNotFoundError:
            return []

    def put(self, key: str, content: bytes, *, durable: bool = True) -> None:
        with self._writing(key, durable) as partial:
            partial.write_bytes(content)
        if durable:
            self._sync_folders(key)

    def put_files(self, files: Mapping[str, Path], *, durable: bool = True) -> None:
        """The caller must not change the files afterwards."""

        def put(key: str) -> None:
            with self._writing(key, durable) as partial:
                self._take(files[key], partial)

        side_by_side(put, files)
        if durable:
            self._sync_folders(*files)

    def replace(
        self, key: str, expected: bytes | None, content: bytes, *, frees_room: bool = False
    ) -> bool:
        with self._locked():
            if self.get(key) != expected:
                return False
            try:
                self.put(key, content)
            except OSError as error:
                if not (frees_room and is_full(error)):
                    raise
                self.delete("reserve")
                try:
                    self.put(key, content)
                finally:
                    self._fill_reserve()  # before another program takes the room
            return True

    def delete(self, *keys: str) -> None:
        for key in keys:
            (self.root / key).unlink(missing_ok=True)
            with suppress(OSError):  # a folder that still holds something
                for parent in Path(key).parents[:-2]:
                    (self.root / parent).rmdir()

    def honours_conditions(self) -> bool:
        with self._locked(), (self.root / "lock").open("ab") as rival:
            return not _try_lock(rival)

    def touch(self, key: str) -> None:
        with suppress(OSError):
            os.utime(self.root / key)

    def keep_reserve(self) -> None:
        """Deleting a model starts with a write, so a full disk must have room left for that."""
        with suppress(OSError, StoreUnavailable):
            if self._reserve_lacks():
                with self._locked():  # or it could take the room that a delete has just made
                    self._fill_reserve()

    def discard_partial_writes(self) -> None:
        """Removes this writer's unfinished files, and those of writers that have long been gone."""
        shutil.rmtree(self._partial, ignore_errors=True)
        for other in self.root.glob("partial/*"):
            with suppress(FileNotFoundError):
                if time.time() - other.stat().st_mtime > _ABANDONED_SECONDS:
                    shutil.rmtree(other, ignore_errors=True)

    def _reserve_lacks(self) -> int:
        try:
            return max(0, _RESERVE_BYTES - (self.root / "reserve").stat().st_size)
        except FileNotFoundError:
            return _RESERVE_BYTES

    def _fill_reserve(self) -> None:
        """Grows the reserve as far as there is room, with random bytes that no disk compresses."""
        with suppress(OSError), (self.root / "reserve").open("ab") as reserve:
            reserve.write(os.urandom(self._reserve_lacks()))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.root.mkdir(parents=True, exist_ok=True)
        deadline = time.monotonic() + _LOCK_SECONDS
        with (self.root / "lock").open("ab") as lock:  # NFS locks only what is open for writing
            while not _try_lock(lock):
                if time.monotonic() > deadline:
                    raise StoreUnavailable(f"another process keeps holding the lock {lock.name}")
                time.sleep(0.005)
            yield

    @contextmanager
    def _writing(self, key: str, durable: bool) -> Iterator[Path]:
        target, partial = self.root / key, self._partial / uuid.uuid4().hex
        self._partial.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            if durable:
                _sync(partial)
            try:
                _move(partial, target)
            except FileNotFoundError:  # a delete took the empty folder away just then
                _move(partial, target)
        finally:
            partial.unlink(missing_ok=True)

    def _sync_folders(self, *keys: str) -> None:
        for folder in {parent for key in keys for parent in Path(key).parents}:
            _sync(self.root / folder)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # another file system, or one without links
        shutil.copyfile(source, target)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _raise_unless_absent(error: OSError) -> None:
    """A folder that can't be read must not pass for an empty one."""
    if not isinstance(error, FileNotFoundError):
        raise error


def _try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
