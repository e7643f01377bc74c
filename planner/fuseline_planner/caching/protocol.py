"""What the planner needs of a store."""

from typing import Protocol


class Cache(Protocol):
    """Keys are SHA-256 digests in hex. An entry may vanish or be damaged at any time."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes) -> None: ...
