"""The repository extension's `load`: an upload, a change of options, or the end of an unload."""

import asyncio
import base64
import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from fuseline_planner.contract.options import Options
from fuseline_service.api.budget import Share
from fuseline_service.api.json_limits import check_json, parse_within_limits
from fuseline_service.api.uploads import receive_files
from fuseline_service.api.v2.views import BACKEND, PLATFORM, configuration
from fuseline_service.errors import ServiceError
from fuseline_service.models.lifecycle import Lifecycle, Rollout
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.settings import Settings
from fuseline_service.store.records import check_name
from fuseline_service.tensors.json_codec import parse_json

_MODEL_FILE = "model.onnx"
_AT_ONCE = Rollout(wait=True, activate=True)
_FROM_THE_MODEL = "Fuseline reads it from the model, so leave it out"
_REMEDIES = {
    "input": _FROM_THE_MODEL,
    "output": _FROM_THE_MODEL,
    "max_batch_size": "batches are on wherever they are safe; leave it out, or give 0 for none",
    "dynamic_batching": "batching needs no settings; leave it out",
    "instance_group": "set `workers` with PATCH /models/{name}",
    "version_policy": "every version can be asked for; PATCH /models/{name} sets the default",
    "ensemble_scheduling": "there are no ensembles; export the steps as one model",
    "sequence_batching": "there are no sequences; pass the state as inputs and outputs",
    "backend": "only ONNX models are served",
    "platform": "only ONNX models are served",
    "name": "it must be the name in the URL",
}


class _Parameter(msgspec.Struct, forbid_unknown_fields=True):
    string_value: str


async def load(
    registry: ModelRegistry,
    lifecycle: Lifecycle,
    name: str,
    parameters: dict[str, Any],
    share: Share,
) -> None:
    """Empties `parameters` and releases `share` before a build, which may take minutes."""
    settings = registry.machine.settings
    files = {key[5:]: value for key, value in parameters.items() if key.startswith("file:")}
    if unknown := parameters.keys() - {"config", *(f"file:{path}" for path in files)}:
        raise _unsupported(f"the parameter {min(unknown)[:200]!r} is not supported; leave it out")
    config = _read_config(parameters.get("config", "{}"), settings)
    parameters.clear()
    true_anyway = {"name": name, "platform": PLATFORM, "backend": BACKEND, "dynamic_batching": {}}
    await lifecycle.catch_up()
    if files:
        _check_folder(registry, check_name(name), files)
        options = Options.parse(_options_in(config, true_anyway, settings))
        async with registry.machine.data.scratch() as folder:
            got = await asyncio.to_thread(receive_files, _decoded(files), folder, settings)
            files.clear()
            share.release()
            await lifecycle.upload(name, got.upload, got.files, options, _AT_ONCE)
        return
    model = registry.record(name) or registry.model(name)
    number = model.number(None)
    if built := registry.deployment(model, number).built:
        true_anyway |= configuration(name, built)
    current = model.versions[number].recipe.parsed_options()
    options = Options.parse(current.given() | _options_in(config, true_anyway, settings))
    share.release()
    if options.canonical() == current.canonical():
        await lifecycle.configure(name, number, {})
    else:
        await lifecycle.replan(name, number, options, _AT_ONCE)


def _read_config(text: object, limits: Settings) -> dict[str, Any]:
    config = None
    if isinstance(text, str):
        encoded = memoryview(text.encode(errors="replace"))
        config = parse_within_limits(encoded, "the parameter 'config'", limits)
    if not isinstance(config, dict):
        raise _invalid("the parameter 'config' must be a string that holds a JSON object")
    return config


def _options_in(
    config: dict[str, Any], true_anyway: dict[str, Any], limits: Settings
) -> dict[str, Any]:
    """Each field of the configuration is obeyed, or holds already, or is refused."""
    options: dict[str, Any] = {}
    for field, value in config.items():
        if field in true_anyway and value == true_anyway[field]:
            continue
        if field == "parameters":
            options |= _plan_options(value, limits)
        elif field == "max_batch_size" and value in (0, "0"):
            options["batching"] = "off"
        else:
            remedy = _REMEDIES.get(field, "leave it out")
            raise _unsupported(f"the config's {field[:200]!r} is not supported as given: {remedy}")
    return options


def _plan_options(parameters: Any, limits: Settings) -> dict[str, Any]:
    try:
        entries = msgspec.convert(parameters, dict[str, _Parameter])
    except (msgspec.ValidationError, UnicodeError):
        example = '{"tuning": {"string_value": "off"}}'
        raise _invalid(f"the config's 'parameters' must be like {example}") from None
    options: dict[str, Any] = {}
    for name, entry in entries.items():
        text = entry.string_value.encode(errors="replace")
        check_json(text, f"the config's parameter {name[:200]!r}", limits)
        try:
            options[name] = parse_json(text, name)
        except ServiceError:  # a word stands for itself
            options[name] = entry.string_value
    return options


def _check_folder(registry: ModelRegistry, name: str, files: Mapping[str, Any]) -> None:
    folders = {path.partition("/")[0] for path in files}
    folder = min(folders)
    if len(folders) > 1 or not re.fullmatch(r"[1-9][0-9]{0,9}", folder):
        raise _invalid(f"the files must lie in one version's folder, as in 'file:1/{_MODEL_FILE}'")
    if f"{folder}/{_MODEL_FILE}" not in files:
        raise _invalid(f"there is no 'file:{folder}/{_MODEL_FILE}' among the files")
    known = next((model for model in registry.models() if model.name == name), None)
    following = known.last_version + 1 if known else 1
    # Clients say 1 by habit, and a retry names the version that it has made.
    if int(folder) not in (1, following, known.default_version if known else 1):
        raise _unsupported(
            f"a version's number can't be chosen; put the files in 'file:{following}/'"
        )


def _decoded(files: Mapping[str, Any]) -> Iterator[tuple[str | None, bytes]]:
    for path, text in files.items():
        try:
            content = base64.b64decode(text, validate=True)
        except (TypeError, ValueError):
            raise _invalid(f"the parameter {f'file:{path}'[:200]!r} is not base64") from None
        name = path.partition("/")[2]
        yield None if name == _MODEL_FILE else name, content


def _invalid(message: str) -> ServiceError:
    return ServiceError("invalid_request", message)


def _unsupported(message: str) -> ServiceError:
    return ServiceError("unsupported_feature", message)
