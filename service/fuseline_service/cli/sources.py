"""A SOURCE on the command line: a file, an exporter's folder or a hub name, with options."""

import json
import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qsl

from fuseline_planner.contract.options import Options
from fuseline_service.cli.exports import ModelFiles, choose_model, companions_of
from fuseline_service.errors import ServiceError

_HUB = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:/(?P<file>[^@]+)|/)?(?:@(?P<revision>.+))?")
_DEEPEST = 2  # folders below an exporter's own, in which files are looked for


@dataclass(frozen=True)
class Source:
    place: str  # without the query
    file: str | None  # the ONNX file in a folder or a repository
    options: Options

    @staticmethod
    def parse(text: str, options: str | None = None) -> "Source":
        """`options` is JSON, which the query adds to."""
        if not os.path.lexists(text):  # a shell leaves `~` alone in the quotes that a query needs
            text = os.path.expanduser(text)  # noqa: PTH111 (a Path would fold the // of hf://)
        place, _, query = (text, "", "") if os.path.lexists(text) else text.partition("?")
        given = dict(parse_qsl(query, keep_blank_values=True))
        file = given.pop("file", None)
        flagged = Options.parse(options).given()
        if twice := flagged.keys() & given.keys():
            raise _invalid(f"give {min(twice)!r} in the source's query or in --options, not both")
        if place.startswith("hf:"):
            if not (found := _HUB.fullmatch(place)):
                form = "hf://ORG/REPO[/PATH/TO/FILE.onnx][@REVISION]"
                raise _invalid(f"{place!r} is not a valid hub name; use the form {form}")
            file = found["file"] or file
        elif not Path(place).exists():
            hint = "; a hub name starts with hf://" * bool(re.fullmatch(r"[\w-]+/[^/]+", place))
            raise _invalid(f"there is no file {place}{'' if place.endswith('.onnx') else hint}")
        typed = {name: _value(name, value) for name, value in given.items()}
        return Source(place, file, Options.parse(flagged | typed))

    @property
    def default_name(self) -> str:
        if found := _HUB.fullmatch(self.place):
            return found["repo"].partition("/")[2]
        path = Path(self.place)
        return path.resolve().name if path.is_dir() else path.stem

    def locate(self, say: Callable[[str], None] = lambda news: None) -> ModelFiles:
        """Downloads what the hub's cache lacks."""
        if found := _HUB.fullmatch(self.place):
            from fuseline_service.cli.hub import download

            return download(found["repo"], found["revision"], self.file, say)
        path = Path(self.place)
        if path.is_dir():
            names = _names_in(path)
            return _files(path, choose_model(names, self.file, self.place), names)
        if not path.is_file():
            raise _invalid(f"there is no file {path}")
        if not self.options.pooling:  # only pooling needs the files beside a lone model
            return ModelFiles(path, {})
        folder = path.absolute().parent
        folder = folder.parent if folder.name == "onnx" else folder
        return _files(folder, path.absolute().relative_to(folder).as_posix(), _names_in(folder))


def _files(folder: Path, model: str, names: Collection[str]) -> ModelFiles:
    companions = {key: folder / name for key, name in companions_of(model, names).items()}
    return ModelFiles(folder / model, companions)


def _names_in(folder: Path) -> list[str]:
    found = (path for depth in range(_DEEPEST + 1) for path in folder.glob("*/" * depth + "*.*"))
    names = (PurePosixPath(path.relative_to(folder)) for path in found if path.is_file())
    return [str(name) for name in names if not any(part.startswith(".") for part in name.parts)]


def _value(name: str, text: str) -> Any:
    if name == "disabled_engines":
        return text.split(",") if text else []
    with suppress(ValueError):
        return json.loads(text)
    return text


def _invalid(message: str) -> ServiceError:
    return ServiceError("invalid_request", message)
