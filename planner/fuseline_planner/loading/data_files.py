"""Checks that each external tensor lies within a plain file in the model's own folder.

ONNX Runtime reads the same entries later, so any entry that it could read otherwise is refused.
"""

import math
import re
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

import onnx
import onnx_ir as ir

from fuseline_planner.contract.errors import MissingData, ModelError, quoted
from fuseline_planner.loading.formats import failed_download
from fuseline_planner.loading.walk import all_tensors

_KEYS = {"location", "offset", "length", "checksum"}
# ONNX Runtime takes the offset in such a "file" for an address in its own memory.
_MEMORY_TAG = re.compile(r"_ORT_\w*MEM_ADDR_")
_RESAVE = "save the model again, with its data files beside it"


class Span(NamedTuple):
    location: str
    start: int
    end: int


def check_data_files(model: onnx.ModelProto, folder: Path) -> dict[str, int]:
    """Returns the size of each file that the model uses, by its location."""
    spans = [(tensor.name, span) for tensor in all_tensors(model) if (span := span_of(tensor))]
    locations = list(dict.fromkeys(span.location for _, span in spans))
    found = {location: _size(folder, location) for location in locations}
    sizes = {location: size for location, size in found.items() if size is not None}
    if missing := [location for location in locations if location not in sizes]:
        raise MissingData(_explain_missing(folder, missing))
    for name, (location, _, end) in spans:
        if sizes[location] < end:
            raise MissingData(
                f"the data file {quoted(location)} is cut short: it has {sizes[location]} bytes, "
                f"and the weight {quoted(name)} ends at byte {end}; send the whole file"
            )
    return sizes


def span_of(tensor: onnx.TensorProto) -> Span | None:
    """Where the tensor's bytes are; None if they are in the model's own file."""
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return None
    weight = f"the weight {quoted(tensor.name)}"
    entries: dict[str, str] = {}
    for entry in tensor.external_data:
        if entry.key not in _KEYS or entry.key in entries:
            fault = " twice" if entry.key in entries else ", which ONNX does not define"
            raise ModelError(
                f"{weight} has the external_data key {quoted(entry.key)}{fault}; {_RESAVE}"
            )
        entries[entry.key] = entry.value
    location = entries.get("location", "")
    if not location or "\0" in location or _MEMORY_TAG.search(location):
        raise ModelError(f"{weight} is external, but names no data file; {_RESAVE}")
    anywhere = PureWindowsPath(location)  # it knows the separators and roots of every system
    if anywhere.root or ".." in anywhere.parts:
        raise ModelError(
            f"{weight} lies in {quoted(location)}, outside the model's folder; {_RESAVE}"
        )
    offset, length = entries.get("offset", "0"), entries.get("length", "0")
    if not all(re.fullmatch(r"[0-9]{1,19}", number) for number in (offset, length)):
        raise ModelError(f"the offset or length of {weight} is not a valid byte count; {_RESAVE}")
    size = _bytes_in(tensor, weight)
    if int(length) not in (0, size):
        raise ModelError(f"{weight} has a length of {length} bytes, but its shape takes {size}")
    return Span(location, int(offset), int(offset) + size)


def _bytes_in(tensor: onnx.TensorProto, weight: str) -> int:
    if min(tensor.dims, default=0) < 0:
        raise ModelError(f"{weight} has a negative size")
    try:
        bits = ir.DataType(tensor.data_type).bitwidth
    except (TypeError, ValueError):
        raise ModelError(f"{weight} has a type that can't be stored in a data file") from None
    return (math.prod(tensor.dims) * bits + 7) // 8


def _refuse_links(folder: Path, location: str) -> None:
    path = PurePosixPath(location)
    if any((folder / step).is_symlink() for step in (path, *path.parents[:-1])):
        raise ModelError(
            f"the data file {quoted(location)} is behind a symbolic link, which could lead"
            " anywhere; copy the folder with `cp -rL`, or, if it is in Hugging Face's cache,"
            " fetch it with `hf download --local-dir`"
        )


def _explain_missing(folder: Path, missing: list[str]) -> str:
    first, name = missing[0], PurePosixPath(missing[0]).name
    more = f", with {len(missing) - 1} more" if len(missing) > 1 else ""
    remedy = "send each data file with the model, under the name that the model uses"
    if name in (entry.name for entry in folder.iterdir() if entry.is_file()):
        remedy = (
            f"there is a {quoted(name)}, but its name must include the folder, which curl drops"
            " unless ';filename=' gives it"
        )
    return f"the data file {quoted(first)} is missing{more}; {remedy}"


def _size(folder: Path, location: str) -> int | None:
    try:
        _refuse_links(folder, location)
        if not (folder / location).is_file():
            return None
        found = failed_download(folder / location)
    except OSError as error:
        raise ModelError(f"can't read the data file {quoted(location)}: {error.strerror}") from None
    if found:
        raise MissingData(f"the data file {quoted(location)} is {found[0]}; {found[1]}")
    return (folder / location).stat().st_size
