"""The limit on model versions that have workers."""

import asyncio
import time
from typing import Protocol

from fuseline_service.errors import ServiceError

_PATIENCE_SECONDS = 10  # for an idle version to leave
_POLL_SECONDS = 0.02


class LoadedVersion(Protocol):
    name: str  # of its model

    @property
    def idle_until(self) -> float | None:
        """When it will unload by itself; None if it is at work, or is to stay."""

    def unload_early(self) -> None: ...


class Capacity:
    """A version has a place from before its build until its last worker has ended for good."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._copies: dict[LoadedVersion, set[int]] = {}

    @property
    def crowded(self) -> bool:
        return len(self._copies) > self._limit

    async def admit(
        self, version: LoadedVersion, copy: int, *, replacing: bool, returning: bool
    ) -> None:
        """A version gets in past the limit if it may be `replacing` one of its model, or is a
        default that is `returning` after it was unloaded to free memory.
        """
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while version not in self._copies and len(self._copies) >= self._limit:
            idle = {each: until for each in self._copies if (until := each.idle_until) is not None}
            if idle and time.monotonic() < deadline:
                min(idle, key=idle.__getitem__).unload_early()
                await asyncio.sleep(_POLL_SECONDS)
            elif returning or (replacing and any(v.name == version.name for v in self._copies)):
                break
            else:
                raise ServiceError(
                    "too_many_models",
                    f"there is no room to load model {version.name!r}, since {self._limit} versions"
                    " are loaded and in use; delete or unload a model, or raise"
                    " FUSELINE_MAX_LOADED_MODELS",
                )
        self._copies.setdefault(version, set()).add(copy)

    def release(self, version: LoadedVersion, copy: int) -> None:
        if copies := self._copies.get(version):
            copies.discard(copy)
            if not copies:
                del self._copies[version]
