"""What a configuration chooses: versions, the model's file, plan options and model settings."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from fuseline_service.building.messages import DeviceInfo
from fuseline_service.errors import ServiceError
from fuseline_service.models.config.parsing import (
    Fields,
    ignored_fields,
    invalid_config,
    is_plan_option,
)
from fuseline_service.store.records import MAX_WORKERS, TritonConfig
from fuseline_service.tensors.json_codec import parse_json

log = logging.getLogger(__name__)

_IMPLIED = ("name", "backend", "platform")  # each can have only one value, so it is not kept


def is_version(folder: str) -> bool:
    """Triton Inference Server also passes over a name that starts with 0."""
    return folder.isascii() and folder.isdecimal() and folder[0] != "0" and len(folder) < 19


def chosen_versions(fields: Fields, present: Collection[int]) -> list[int]:
    """In ascending order. With no `version_policy` it is the highest alone."""
    policy = fields.get("version_policy", {})
    if "specific" in policy:
        chosen = sorted(set(policy["specific"].get("versions", ())))
        if missing := [number for number in chosen if number not in present]:
            raise invalid_config(f"version_policy names version {missing[0]}, which does not exist")
    elif "all" in policy:
        chosen = sorted(present)
    else:
        count = policy.get("latest", {"num_versions": 1}).get("num_versions", 0)
        chosen = sorted(present)[max(len(present) - count, 0) :]
    if not chosen:
        raise invalid_config("version_policy chooses no version")
    return chosen


def model_file(fields: Fields, number: int, is_file: Callable[[str], bool]) -> str:
    """Its path in the model's folder. It may lie in a folder of that name, with its data files."""
    path = _inside(f"{number}/{fields.get('default_model_filename', 'model.onnx')}")
    return f"{path}/model.onnx" if is_file(f"{path}/model.onnx") else path


def plan_options(fields: Fields) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if "max_batch_size" in fields and fields["max_batch_size"] == 0:
        options["batching"] = "off"
    for name, entry in fields.get("parameters", {}).items():
        if is_plan_option(name):
            options[name] = text = entry.get("string_value", "")
            with suppress(ServiceError):  # a word stands for itself
                options[name] = parse_json(text.encode(errors="replace"), name)
    return options


def model_settings(fields: Fields, devices: Sequence[DeviceInfo]) -> dict[str, int]:
    settings = {}
    if cards := _instances(fields, devices):
        settings["workers"] = len(cards)
    if size := queue_policy(fields).get("max_queue_size"):
        settings["max_queue"] = size
    return settings


def wants_the_cpu(fields: Fields) -> bool:
    return {group.get("kind") for group in fields.get("instance_group", ())} == {"KIND_CPU"}


def queue_policy(fields: Fields) -> Fields:
    policy: Fields = fields.get("dynamic_batching", {}).get("default_queue_policy", {})
    return policy


def kept_config(
    fields: Fields, devices: Sequence[DeviceInfo], read: Callable[[str], bytes | None]
) -> TritonConfig | None:
    """What stays with a version, if anything. `read` gives a file of the model's folder."""
    files = {}
    for path in _named_files(fields):
        if (content := read(_inside(path))) is None:
            raise invalid_config(f"the config names the file {path[:200]!r}, which is missing")
        files[path] = content
    kept = {name: value for name, value in fields.items() if name not in _IMPLIED}
    cards = _instances(fields, devices)
    return TritonConfig(fields=kept, files=files, cards=cards) if kept else None


def log_departures(name: str, fields: Fields, devices: Sequence[DeviceInfo]) -> None:
    if ignored := ignored_fields(fields):
        message = "model %r: ignoring config fields that only tune Triton Inference Server: %s"
        log.info(message, name, ", ".join(ignored))
    other_kind = "KIND_CPU" if devices[0].kind == "cuda" else "KIND_GPU"
    ours = {device.index for device in devices if device.kind == "cuda"}
    groups = fields.get("instance_group", ())
    if any(g.get("kind") == other_kind or not ours.issuperset(g.get("gpus", ())) for g in groups):
        message = "model %r: instance_group names a device that can't be used, so it runs on %s"
        log.warning(message, name, ",".join(device.name for device in devices))


def _instances(fields: Fields, devices: Sequence[DeviceInfo]) -> list[int]:
    """The card of each worker. A group has `count` on each card that it names, or on each card."""
    cards: list[int] = []
    for group in fields.get("instance_group", ()):
        if group.get("passive"):
            continue
        named = group.get("gpus") if devices[0].kind == "cuda" else None
        on_cards = group.get("kind", "KIND_AUTO") in ("KIND_AUTO", "KIND_GPU")
        places = named or [device.index for device in (devices if on_cards else devices[:1])]
        count = max(group.get("count", 1), 1)
        if len(cards) + count * len(places) > MAX_WORKERS:
            raise invalid_config(f"instance_group asks for more than {MAX_WORKERS} instances")
        cards += places * count
    return cards


def _named_files(fields: Fields) -> Iterator[str]:
    for output in fields.get("output", ()):
        if "label_filename" in output:
            yield output["label_filename"]
    for sample in fields.get("model_warmup", ()):
        for given in sample.get("inputs", {}).values():
            if "input_data_file" in given:
                yield f"warmup/{given['input_data_file']}"


def _inside(text: str) -> str:
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts or "\0" in text:
        message = f"the config names the file {text[:200]!r}, which is outside the model's folder"
        raise invalid_config(message)
    return str(path)
