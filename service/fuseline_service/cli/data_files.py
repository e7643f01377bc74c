"""Finds the external data files that a model names, and refuses any outside its folder."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.message import DecodeError, Message

from fuseline_planner.contract.errors import MissingData, ModelError

_PROTOBUF_BYTES = 2 << 30


def data_files(model: Path) -> dict[str, Path]:
    """By the name that the model knows each by."""
    homes = _homes(model)
    return {str(name): _find(name, model.parent, homes) for name in data_locations(model)}


def data_locations(model: Path) -> list[PurePosixPath]:
    if model.stat().st_size > _PROTOBUF_BYTES:
        raise ModelError(f"{model} is not an ONNX model, whose own file holds at most 2 GiB")
    try:
        proto = onnx.load_model_from_string(model.read_bytes())
    except DecodeError:
        return []  # the service says what kind of file it is instead
    return sorted({PurePosixPath(location) for location in _locations(proto)})


def loadable(model: Path, spare: Path) -> Path:
    """The model, or a copy in `spare` if ONNX Runtime would refuse the links to its data files."""
    files = data_files(model) if model.is_symlink() else {}
    if all(file.is_relative_to(model.resolve().parent) for file in files.values()):
        return model
    for location, file in (files | {model.name: model}).items():
        (spare / location).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, spare / location)
    return spare / model.name


def _locations(message: Message) -> Iterator[str]:
    """Every field is searched: tensors also sit in attributes, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            entries = message.external_data
            yield from (os.fsdecode(entry.value) for entry in entries if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _locations(part)


def _homes(model: Path) -> list[Path]:
    """Where a link in the model's folder may lead."""
    folder = model.parent.resolve()
    for above in folder.parents:
        if above.name == "snapshots" and above.parent.name.startswith("models--"):
            # Hugging Face's cache keeps contents beside the snapshots, or shares them among models.
            return [folder, above.parent / "blobs", above.parent.parent / "blobs"]
    return [folder, model.resolve().parent]


def _find(location: PurePosixPath, folder: Path, homes: list[Path]) -> Path:
    name = str(location)
    if not name.isprintable():
        raise ModelError(f"the model names a data file {name!r}, with a control character")
    escapes = location.is_absolute() or ".." in location.parts
    file = Path(os.path.realpath(folder / location))
    if escapes or not any(map(file.is_relative_to, homes)):
        raise ModelError(
            f"the model's data file {name!r} lies outside its folder;"
            " save the model with its data files beside it"
        )
    if not file.is_file():
        raise MissingData(f"the model needs the data file {folder / location}, which is missing")
    return file
