"""The repository extension's `load`: it reads a folder again, uploads files, or sets a config."""

import asyncio
import base64
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from typing import Any

from fuseline_planner.contract.options import Options
from fuseline_service.api.budget import Share
from fuseline_service.api.json_limits import check_json, parse_within_limits
from fuseline_service.api.uploads import receive_files
from fuseline_service.api.v2.requests import unsupported_parameter
from fuseline_service.api.v2.views import configuration
from fuseline_service.errors import ServiceError
from fuseline_service.models.config import choices
from fuseline_service.models.config.parsing import (
    Fields,
    is_plan_option,
    parse_object,
    refuse_unsupported,
)
from fuseline_service.models.lifecycle import Lifecycle, Rollout
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.models.repository import Repository
from fuseline_service.settings import Settings
from fuseline_service.store.records import Model, TritonConfig, check_name

# These two become part of the model's record, which every replica reads often.
_MAX_CONFIG_BYTES = 1 << 20
_MAX_NAMED_FILE_BYTES = 8 << 20  # labels and warm-up data together


class Loader:
    def __init__(
        self, registry: ModelRegistry, lifecycle: Lifecycle, repository: Repository | None
    ) -> None:
        self._registry, self._lifecycle, self._repository = registry, lifecycle, repository
        self._machine = registry.machine

    async def new_folders(self) -> dict[str, bool]:
        return await self._repository.new_folders() if self._repository else {}

    async def load(self, name: str, parameters: dict[str, Any], share: Share) -> None:
        """Empties `parameters` and releases `share` before a build, which may take minutes.

        A file in `parameters` is bytes, or base64 text.
        """
        await self._registry.run_to_end(self._load(name, parameters, share))

    async def _load(self, name: str, parameters: dict[str, Any], share: Share) -> None:
        files = {key[5:]: value for key, value in parameters.items() if key.startswith("file:")}
        if unknown := parameters.keys() - {"config", *(f"file:{path}" for path in files)}:
            raise unsupported_parameter(min(unknown))
        fields = _read_config(parameters.get("config", "{}"), self._machine.settings)
        parameters.clear()
        refuse_unsupported(fields, name)
        if files:
            return await self._upload(check_name(name), fields, files, share)
        share.release()
        if self._repository and await self._repository.provides(name):
            return await self._repository.load(name, fields or None)
        return await self._serve_stored(name, fields)

    async def _upload(self, name: str, fields: Fields, files: dict[str, Any], share: Share) -> None:
        self._lifecycle.check_writable(name)
        await self._lifecycle.catch_up()
        machine = self._machine
        await asyncio.to_thread(_decode, files)
        options = Options.parse(choices.plan_options(fields))
        config = self._stored_config(fields, files.get)
        if config and sum(map(len, config.files.values())) > _MAX_NAMED_FILE_BYTES:
            message = f"labels and warm-up data are larger than {_MAX_NAMED_FILE_BYTES:,} bytes"
            raise ServiceError("request_too_large", f"{message}; use --model-repository")
        folders = _version_folders(fields, files)
        numbers = _numbers(self._registry.record(name), list(folders))
        choices.log_departures(name, fields, machine.devices)
        async with AsyncExitStack() as stack:
            uploads = []
            for contents in folders.values():
                scratch = await stack.enter_async_context(machine.data.scratch())
                parts = contents.items()
                uploads.append(
                    await asyncio.to_thread(receive_files, parts, scratch, machine.settings)
                )
                contents.clear()
            files.clear()
            share.release()
            made = []
            for got, number in zip(uploads, numbers, strict=True):
                rollout = Rollout(wait=True, activate=True, number=number, config=config)
                version = await self._lifecycle.upload(
                    name, got.upload, got.files, options, rollout
                )
                made.append(version.number)
        await self._finish(name, made, fields, rollout)

    async def _serve_stored(self, name: str, fields: Fields) -> None:
        await self._lifecycle.catch_up()
        model = self._registry.record(name) or self._registry.model(name)
        if not fields:
            return await self._lifecycle.configure(name, model.number(None), {})
        numbers = [model.number(None)]
        if "version_policy" in fields:
            ready = [number for number, each in model.versions.items() if each.state == "ready"]
            numbers = choices.chosen_versions(fields, ready)
        version = model.versions[numbers[-1]]
        if built := self._registry.deployment(model, numbers[-1]).built:
            fields = _changes(fields, parse_object(configuration(name, built, None)))
        kept_files = version.config.files if version.config else {}
        config = self._stored_config(fields, kept_files.get)
        current = version.recipe.parsed_options()
        batching = {"batching": "auto"} if fields.get("max_batch_size") else {}
        options = Options.parse(current.given() | batching | choices.plan_options(fields))
        choices.log_departures(name, fields, self._machine.devices)
        rollout = Rollout(wait=True, activate=True, config=config)
        if options.canonical() != current.canonical():
            replanned = await self._lifecycle.replan(name, numbers[-1], options, rollout)
            numbers = [*numbers[:-1], replanned.number]
        return await self._finish(name, numbers, fields, rollout)

    def _stored_config(
        self, fields: Fields, read: Callable[[str], bytes | None]
    ) -> TritonConfig | None:
        """Plan options are left to the version's recipe, since a replan may change them."""
        kept = dict(fields)
        if others := {k: v for k, v in kept.pop("parameters", {}).items() if not is_plan_option(k)}:
            kept["parameters"] = others
        return choices.kept_config(kept, self._machine.devices, read)

    async def _finish(
        self, name: str, numbers: list[int], fields: Fields, rollout: Rollout
    ) -> None:
        """The last of `numbers` becomes the default version."""
        settings = choices.model_settings(fields, self._machine.devices)
        await self._lifecycle.set_config(name, numbers, rollout.config)
        await self._lifecycle.configure(name, numbers[-1], settings)
        if "version_policy" in fields:
            await self._lifecycle.exclude_others(name, numbers)


def _read_config(text: object, limits: Settings) -> Fields:
    config = None
    if isinstance(text, str):
        encoded = memoryview(text.encode(errors="replace"))
        config = parse_within_limits(encoded, "the parameter 'config'", limits)
        if len(encoded) > _MAX_CONFIG_BYTES:
            message = f"the parameter 'config' is longer than {_MAX_CONFIG_BYTES:,} bytes"
            raise ServiceError("request_too_large", message)
    if not isinstance(config, dict):
        raise _invalid("the parameter 'config' must be a string that holds a JSON object")
    fields = parse_object(config)
    for name, entry in fields.get("parameters", {}).items():
        if is_plan_option(name):  # its value is parsed as JSON later
            value = entry.get("string_value", "").encode(errors="replace")
            check_json(value, f"the config's parameter {name[:200]!r}", limits)
    return fields


def _changes(fields: Fields, plain: Fields) -> Fields:
    """The fields that differ from `plain`, which the version reports when it has no config."""
    changed = {key: value for key, value in fields.items() if value != plain.get(key)}
    if fields.get("max_batch_size") and changed.keys() & {"input", "output"}:
        changed["max_batch_size"] = fields["max_batch_size"]  # their dims leave out the batch axis
    return changed


def _decode(files: dict[str, Any]) -> None:
    for path, given in files.items():
        try:
            files[path] = given if type(given) is bytes else base64.b64decode(given, validate=True)
        except (TypeError, ValueError):
            raise _invalid(f"the parameter {f'file:{path}'[:200]!r} is not base64") from None


def _version_folders(
    fields: Fields, files: Mapping[str, bytes]
) -> dict[int, dict[str | None, bytes]]:
    """Each chosen version's data files by name, and its model's file under None."""
    tops = {path.partition("/")[0] for path in files if "/" in path}
    if not (present := [int(top) for top in tops if choices.is_version(top)]):
        raise _invalid("the files must lie in a version's folder, as in 'file:1/model.onnx'")
    folders = {}
    for number in choices.chosen_versions(fields, present):
        if (model := choices.model_file(fields, number, files.__contains__)) not in files:
            raise _invalid(f"there is no {f'file:{model}'[:200]!r} among the files")
        beside = f"{model.rpartition('/')[0]}/"
        folders[number] = {
            None if path == model else path.removeprefix(beside): content
            for path, content in files.items()
            if path.startswith(beside)
        }
    return folders


def _numbers(known: Model | None, folders: list[int]) -> list[int | None]:
    """The number that each folder's version is to have. None is the next one."""
    if known is None or len(folders) > 1 or folders[0] > known.last_version:
        return [*folders]
    # Clients send version 1 by habit, and a retry names the version that its first try made.
    return [None] if folders[0] in (1, known.default_version) else [*folders]


def _invalid(message: str) -> ServiceError:
    return ServiceError("invalid_request", message)
