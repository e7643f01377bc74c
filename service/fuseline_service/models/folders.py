"""Reads a model repository, in which a model is NAME/config.pbtxt and NAME/VERSION/model.onnx."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fuseline_planner.contract.options import Options
from fuseline_service.building.messages import DeviceInfo
from fuseline_service.errors import ServiceError
from fuseline_service.models.config import choices
from fuseline_service.models.config.parsing import Fields, parse_text, refuse_unsupported, text_of
from fuseline_service.store.records import ModelSettings, TritonConfig

_CONFIG_FILE = "config.pbtxt"
# By these, Triton Inference Server picks a back end where the config names none.
_OTHER_BACK_ENDS = {
    "model.py": "Python",
    "model.pt": "PyTorch",
    "model.plan": "TensorRT",
    "model.savedmodel": "TensorFlow",
    "model.graphdef": "TensorFlow",
    "model.xml": "OpenVINO",
}


@dataclass(frozen=True)
class ModelFolder:
    files: dict[int, Path]  # the ONNX file of each version that is to serve, in ascending order
    options: Options
    settings: ModelSettings
    config: TritonConfig | None


def model_names(root: Path) -> list[str]:
    """It passes over folders with no model, such as lost+found, and names that are not UTF-8."""
    folders = (path for path in root.iterdir() if not path.name.startswith(".") and path.is_dir())
    names = (folder.name for folder in folders if _holds_a_model(folder))
    return sorted(name for name in names if name.encode(errors="ignore").decode() == name)


def versions_in(folder: Path) -> list[int]:
    found = (path for path in folder.glob("*") if choices.is_version(path.name))
    return sorted(int(path.name) for path in found if path.is_dir())


def read_config(folder: Path) -> Fields:
    """Raises for a broken link, so that the model never serves without its config."""
    path = folder / _CONFIG_FILE
    return parse_text(text_of(path.read_bytes())) if os.path.lexists(path) else {}


def read_folder(folder: Path, devices: Sequence[DeviceInfo], fields: Fields) -> ModelFolder:
    def read(path: str) -> bytes | None:
        return (folder / path).read_bytes() if (folder / path).is_file() else None

    if not folder.is_dir():
        raise ServiceError("unusable_file", f"the folder {folder} is gone")
    refuse_unsupported(fields, folder.name)
    if not (present := versions_in(folder)):
        raise ServiceError("unusable_file", "it has no version; put its file in 1/model.onnx")
    files = {n: _model_file(folder, fields, n) for n in choices.chosen_versions(fields, present)}
    options = Options.parse(choices.plan_options(fields))
    options.check_target(devices[0].kind)
    # With no instance_group, a model has one instance on each card.
    settings = {"workers": len(devices)} | choices.model_settings(fields, devices)
    config = choices.kept_config(fields, devices, read)
    choices.log_departures(folder.name, fields, devices)
    return ModelFolder(files, options, ModelSettings(**settings), config)


def _holds_a_model(folder: Path) -> bool:
    try:
        return (folder / _CONFIG_FILE).exists() or bool(versions_in(folder))
    except PermissionError:  # reading it will report that
        return folder.name != "lost+found"


def _model_file(folder: Path, fields: Fields, number: int) -> Path:
    path = choices.model_file(fields, number, lambda path: (folder / path).is_file())
    if (folder / path).is_file():
        return folder / path
    for name, back_end in _OTHER_BACK_ENDS.items():
        if (folder / str(number) / name).exists():
            message = f"{number}/{name} needs the {back_end} back end"
            raise ServiceError("unsupported_feature", f"{message}, and only ONNX models are served")
    if (folder / path).is_symlink():
        raise ServiceError("unusable_file", f"{path} is a link that leads to no file")
    remedy = "give the ONNX file that name, or set default_model_filename in config.pbtxt"
    raise ServiceError("unusable_file", f"its folder has no file {path}; {remedy}")
