"""Reads build.toml, the list of kernels. The native build runs this with a bare interpreter."""

import hashlib
import tomllib
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from fuseline_kernels import library_path

EDITION = 2

_PACKAGE = Path(__file__).parent
_Entry = TypeVar("_Entry", "Library", "InstructionSet", "KernelEntry")


class ManifestError(ValueError):
    pass


@dataclass(frozen=True)
class Library:
    """What is compiled once; its includes and flags hold for the CPU kernels too."""

    sources: tuple[str, ...]
    includes: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class InstructionSet:
    processors: tuple[str, ...] = ()  # none means all
    flags: tuple[str, ...] = ()
    # The set that this one adds integer dot products to, whose processors and flags it has too.
    extends: str = ""


@dataclass(frozen=True)
class KernelEntry:
    backend: Literal["cpu", "cuda"]
    problem: str  # the name of its class, in lower case
    implementation: str  # the class that writes its launches, as "module:name"
    sources: tuple[str, ...]
    dependencies: tuple[str, ...] = ()  # the files that it shares with other kernels
    includes: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    capabilities: tuple[int, ...] = ()  # its CUDA architectures, such as 90; none means all
    integer_products: bool = False  # only such kernels are built for a set that extends another


@dataclass(frozen=True)
class Manifest:
    library: Library
    instruction_sets: Mapping[str, InstructionSet]
    kernels: Mapping[str, KernelEntry]


def _refuse_unknown(table: object, known: set[str], where: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ManifestError(f"{where} must be a table")
    if unknown := sorted(table.keys() - known):
        raise ManifestError(f"{where} has the unknown key {unknown[0]!r}")
    return table


def _entry(kind: type[_Entry], table: object, where: str) -> _Entry:
    values = _refuse_unknown(table, {field.name for field in fields(kind)}, where)
    for field in fields(kind):
        if field.default is MISSING and field.name not in values:
            raise ManifestError(f"{where} lacks the key {field.name!r}")
    for key, value in values.items():
        item = int if key == "capabilities" else str
        if key == "backend":
            if value not in ("cpu", "cuda"):
                raise ManifestError(f"{where} has the unknown back end {value!r}")
        elif key in ("problem", "implementation", "extends"):
            if not isinstance(value, str):
                raise ManifestError(f"{where}.{key} must be a string")
        elif key == "integer_products":
            if not isinstance(value, bool):
                raise ManifestError(f"{where}.{key} must be true or false")
        elif isinstance(value, list) and all(isinstance(each, item) for each in value):
            values[key] = tuple(value)
        else:
            raise ManifestError(f"{where}.{key} must be a list of {item.__name__}")
    return kind(**values)


def parse(text: str) -> Manifest:
    keys = {"edition", *(field.name for field in fields(Manifest))}
    document = _refuse_unknown(tomllib.loads(text), keys, "build.toml")
    if (edition := document.get("edition")) != EDITION:
        raise ManifestError(f"build.toml has edition {edition}, but this release reads {EDITION}")

    def section(kind: type[_Entry], key: str) -> dict[str, _Entry]:
        tables = document.get(key, {})
        return {name: _entry(kind, table, f"{key}.{name}") for name, table in tables.items()}

    library = _entry(Library, document.get("library"), "library")
    sets = section(InstructionSet, "instruction_sets")
    for name, each in sets.items():
        if each.extends and each.extends not in sets:
            raise ManifestError(f"instruction_sets.{name} extends the unknown set {each.extends!r}")
    return Manifest(library, sets, section(KernelEntry, "kernels"))


def path() -> Path:
    """A wheel has the manifest inside the package; the source tree, beside it."""
    installed = _PACKAGE / "build.toml"
    return installed if installed.is_file() else _PACKAGE.parent / "build.toml"


@cache
def load() -> Manifest:
    return parse(path().read_text())


@cache
def kernel_build() -> str:
    """A digest of the manifest, the Python sources, and the native sources as compiled."""
    digest = hashlib.sha256()
    for file in (path(), Path(library_path()), *sorted(_PACKAGE.rglob("*.py"))):
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()
