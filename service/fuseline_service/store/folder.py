"""A folder that behaves as an object store: whole objects, atomic and conditional writes.

The rest of the store uses these operations alone, so a bucket can take the folder's place.
"""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._partial = root / "partial"

    def get(self, key: str) -> bytes | None:
        try:
            return (self.root / key).read_bytes()
        except FileNotFoundError:
            return None

    def get_file(self, key: str, path: Path, *, link: bool) -> None:
        """Raises FileNotFoundError. With `link`, `path` may share the object's bytes on disk."""
        path.parent.mkdir(parents=True, exist_ok=True)
        (_link_or_copy if link else shutil.copyfile)(self.root / key, path)

    def keys(self, prefix: str) -> list[str]:
        return sorted(
            Path(folder, name).relative_to(self.root).as_posix()
            for folder, _, names in os.walk(self.root / prefix)
            for name in names
        )

    def put(self, key: str, content: bytes, *, durable: bool = True) -> None:
        with self._writing(key, durable) as partial:
            partial.write_bytes(content)

    def put_file(self, key: str, path: Path, *, durable: bool = True) -> None:
        """The caller must not change the file afterwards."""
        with self._writing(key, durable) as partial:
            _link_or_copy(path, partial)

    def replace(self, key: str, expected: bytes | None, content: bytes) -> bool:
        """Write only if the object is still `expected`, where None means absent."""
        self.root.mkdir(parents=True, exist_ok=True)
        with _descriptor(self.root) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self.get(key) != expected:
                return False
            self.put(key, content)
            return True

    def delete(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)
        with suppress(OSError):  # a folder that still holds something
            for parent in Path(key).parents[:-2]:
                (self.root / parent).rmdir()

    def discard_partial_writes(self) -> None:
        shutil.rmtree(self._partial, ignore_errors=True)

    @contextmanager
    def _writing(self, key: str, durable: bool) -> Iterator[Path]:
        target, partial = self.root / key, self._partial / uuid.uuid4().hex
        self._partial.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            if durable:
                _sync(partial)
            target.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(target)
            if durable:
                for parent in Path(key).parents:
                    _sync(self.root / parent)
        finally:
            partial.unlink(missing_ok=True)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # another file system, or one without links
        shutil.copyfile(source, target)


@contextmanager
def _descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    with _descriptor(path) as descriptor:
        os.fsync(descriptor)
