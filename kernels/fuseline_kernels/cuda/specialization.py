"""What a cubin is compiled from, and the label that records this at the end of the cubin."""

from __future__ import annotations

import json
import struct
import zlib
from collections import namedtuple
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

Path = tuple[int, ...]

_LABEL = struct.Struct("<4sIII")  # magic, the lengths of the ELF image and the text, a checksum
_MAGIC = b"FSL2"


@dataclass(frozen=True)
class Parameter:
    """Passed at launch: its Triton type, and a power of two that is promised to divide it."""

    type: str
    multiple: int = 1


@dataclass(frozen=True)
class Specialization:
    function: str  # "module.name" in the kernels package
    # JSON by parameter name: constants, lists, records, and {"$": [type, multiple]}.
    signature: str
    capability: int
    warps: int
    stages: int
    contracts: bool  # a multiplication and an addition may become one FMA

    @property
    def entry(self) -> str:
        return self.function.partition(".")[2]

    def bind(self, value: Callable[[Path, Any], Any]) -> dict[str, Any]:
        """The arguments, with `value` of each constant and `Parameter`, visited in order."""

        def walk(node: Any, path: Path) -> Any:
            match node:
                case {"$": [kind, multiple]}:
                    return value(path, Parameter(kind, multiple))
                case dict():
                    record: Any = namedtuple("record", node)  # type: ignore[misc]
                    return record(*walk(list(node.values()), path))
                case list():
                    return tuple(walk(item, (*path, i)) for i, item in enumerate(node))
            return value(path, node)

        signature = json.loads(self.signature)
        return dict(zip(signature, walk(list(signature.values()), ()), strict=True))


@dataclass(frozen=True)
class Box:
    """What one TMA instruction moves. The compiler may cut a descriptor's block into several."""

    shape: tuple[int, ...]  # outermost first
    swizzle: int  # a CUtensorMapSwizzle


@dataclass(frozen=True)
class Cubin:
    source: Specialization
    threads: int
    shared_bytes: int
    elf: bytes
    boxes: tuple[Box, ...]  # one for each descriptor among the parameters

    def image(self) -> bytes:
        """The ELF file and then its label, which the driver never reads."""
        facts = asdict(self)
        del facts["elf"]
        text = json.dumps(facts).encode()
        checksum = zlib.crc32(self.elf + text)
        return self.elf + text + _LABEL.pack(_MAGIC, len(self.elf), len(text), checksum)


def read_cubins(images: bytes) -> Iterator[Cubin]:
    """The cubins of images laid end to end, last first, as far as they are intact."""
    end = len(images) - _LABEL.size
    while end >= 0:
        magic, elf_size, text_size, checksum = _LABEL.unpack_from(images, end)
        start = end - text_size - elf_size
        if magic != _MAGIC or start < 0 or zlib.crc32(images[start:end]) != checksum:
            return
        facts = json.loads(images[end - text_size : end])
        source = Specialization(**facts.pop("source"))
        boxes = tuple(Box(tuple(box["shape"]), box["swizzle"]) for box in facts.pop("boxes"))
        yield Cubin(source, elf=images[start : end - text_size], boxes=boxes, **facts)
        end = start - _LABEL.size
