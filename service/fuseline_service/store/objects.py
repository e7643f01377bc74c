"""What the store needs of a folder or a bucket: whole objects under keys."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol, TypeVar

from fuseline_service.errors import ServiceError

T = TypeVar("T")

_AT_ONCE = 16


class Objects(Protocol):
    """A write is atomic, and durable once it returns. A prefix is whole segments of a key."""

    def get(self, key: str) -> bytes | None: ...

    def get_all(self, prefix: str) -> dict[str, bytes]: ...

    def get_file(self, key: str, path: Path) -> None:
        """Raises FileNotFoundError."""

    def keys(self, prefix: str) -> list[str]: ...

    def top_level(self) -> list[str]:
        """The distinct first path segments of all keys."""

    def put(self, key: str, content: bytes) -> None: ...

    def put_files(self, files: Mapping[str, Path]) -> None: ...

    def replace(
        self, key: str, expected: bytes | None, content: bytes, *, frees_room: bool = False
    ) -> bool:
        """Write only if the object is still `expected`, where None means absent.

        A write that `frees_room`, by letting files be deleted, succeeds even on a full disk.
        """

    def delete(self, *keys: str) -> None: ...

    def honours_conditions(self) -> bool:
        """Whether `replace` really excludes other writers, found by trying."""


class StoreUnavailable(ServiceError):
    """`reason` is for the log, since it may name paths and hosts."""

    def __init__(self, reason: str, *, lasting: bool = False) -> None:
        super().__init__(
            "store_unavailable",
            "the model store can't be used now, and the service's log says why; try again shortly",
        )
        self.reason = reason
        self.lasting = lasting  # waiting will not mend it


def side_by_side(work: Callable[[T], object], items: Iterable[T]) -> None:
    """Runs `work` on threads: for thousands of files, flushes or round trips add up to minutes."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(work, items))
