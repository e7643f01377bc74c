"""Makes a build's messages fit to leave the machine: no path of ours, no control characters.

Libraries write these messages, and quote names from the model in them. A node's name often looks
like a path, so only known folders and the positions in source files are taken out.
"""

import json
import os
import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import fuseline_kernels
import fuseline_planner
import fuseline_service
from fuseline_service.logs import printable

_MAX_CHARACTERS = 2000
_SOURCE_POSITION = re.compile(r"(?<![\w.-])(?:/[\w.+-]+)+/(?=[\w.-]+\.(?:cc|cpp|cuh?|h|py):\d)")
_SENTENCES = ("message", "note", "reason")  # the fields of a plan that hold free text


class Redactor:
    def __init__(self, folders: Iterable[Path]) -> None:
        """The installation, the home and the temporary folder are hidden besides `folders`."""
        packages = (fuseline_kernels, fuseline_planner, fuseline_service)
        known = [
            *folders,
            *(Path(entry) for package in packages for entry in package.__path__),
            *map(Path, filter(None, (*sys.path, sys.prefix, os.environ.get("HOME")))),
            Path(tempfile.gettempdir()),
        ]
        spellings = {str(form) for path in known for form in (path.absolute(), path.resolve())}
        longest_first = sorted(spellings - {"/"}, key=len, reverse=True)
        choices = "|".join(map(re.escape, longest_first))
        self._folders = re.compile(rf"(?<![\w.-])(?:{choices})(?:/|(?![\w.-]))")

    def sentence(self, text: str) -> str:
        text = _SOURCE_POSITION.sub("", self._folders.sub("", text[: 4 * _MAX_CHARACTERS]))
        if len(text) > _MAX_CHARACTERS:
            text = f"{text[:_MAX_CHARACTERS]}..."
        return printable(text)

    def plan(self, text: str) -> str:
        """JSON in, and JSON out."""

        def redact(fields: dict[str, Any]) -> dict[str, Any]:
            for key in _SENTENCES:
                if isinstance(fields.get(key), str):
                    fields[key] = self.sentence(fields[key])
            return fields

        return json.dumps(json.loads(text, object_hook=redact))
