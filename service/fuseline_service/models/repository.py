"""Serves the models of `--model-repository`. The folder is only ever read.

Their records are never stored, so each start serves what the folder holds then. Their files are
copied to the data directory, where they and their built models last while they are in the folder.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path

from fuseline_planner.contract.errors import ClientError
from fuseline_service.errors import ServiceError
from fuseline_service.models.config.choices import wants_the_cpu
from fuseline_service.models.config.interface import Interface
from fuseline_service.models.config.parsing import Fields
from fuseline_service.models.deployment import Deployment, Machine
from fuseline_service.models.folders import (
    ModelFolder,
    model_names,
    read_config,
    read_folder,
    versions_in,
)
from fuseline_service.models.lifecycle import recipe_of
from fuseline_service.models.pending import announce
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.models.startup import LocalUpload
from fuseline_service.store.records import BuildRecipe, Failure, Model, UploadManifest, Version

log = logging.getLogger(__name__)

_NO_FILES = BuildRecipe(upload="0" * 64, options={})


class _MountedModel(Model):
    def is_resident(self, number: int) -> bool:
        """Every version that the version_policy chose stays loaded, not only the default one."""
        return self.versions[number].state == "ready" and not self.unloaded


class Repository:
    """`locate` finds and hashes an ONNX file and its data files."""

    def __init__(
        self, root: Path, registry: ModelRegistry, locate: Callable[[str], Awaitable[LocalUpload]]
    ) -> None:
        self._root, self._registry, self._locate = root, registry, locate
        self._machine = registry.machine
        self._cpu: Machine | None = None  # made when a model on a GPU host first asks for it
        self._store = registry.machine.data.store
        self._holds: dict[str, ExitStack] = {}  # on the files of each model that serves
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        try:
            self._first = model_names(root)
        except OSError as error:
            message = f"--model-repository {root} can't be read: {error.strerror}"
            raise ServiceError("invalid_setting", message) from None
        if not self._first:
            log.warning("%s holds no model, which is a folder like NAME/1/model.onnx", root)
        registry.mounted.update(self._first)
        registry.awaited.update(self._first)
        self._store.holds.everything = True

    async def load_all(self) -> None:
        """A model that can't be served is listed as unavailable, and the others go on."""
        await self._registry.restored.wait()
        for name in self._first:
            with suppress(ServiceError):
                await self.load(name, None)
            self._registry.awaited.discard(name)
        self._store.holds.everything = False
        await self._machine.builder.sweep()

    async def provides(self, name: str) -> bool:
        return name in await self.new_folders() or name in self._registry.mounted

    async def new_folders(self) -> dict[str, bool]:
        """The folders that no model is named after yet, each with whether it is being loaded."""
        try:
            names = await asyncio.to_thread(model_names, self._root)
        except OSError:
            return {}
        registry = self._registry
        new = (name for name in names if not (name in registry.mounted or registry.record(name)))
        return {name: self._turns[name].locked() for name in new}

    async def load(self, name: str, config: Fields | None) -> None:
        """Read the model's folder, and serve that. If it fails, what served before goes on."""
        async with self._turns[name]:
            try:
                path = self._root / name
                fields = config or await asyncio.to_thread(read_config, path)
                machine = await self._machine_for(fields)
                folder = await asyncio.to_thread(read_folder, path, machine.devices, fields)
                await self._serve(name, folder, machine)
            except (ServiceError, ClientError, OSError) as fault:
                error = _explained(fault)
                await self._report(name, error)
                raise error from None
            finally:
                self._registry.in_background(self._machine.builder.sweep())

    async def _machine_for(self, fields: Fields) -> Machine:
        if self._machine.device.kind == "cpu" or not wants_the_cpu(fields):
            return self._machine
        self._cpu = self._cpu or await self._machine.on_the_cpu()
        return self._cpu

    async def _serve(self, name: str, folder: ModelFolder, machine: Machine) -> None:
        default = max(folder.files)
        record = _MountedModel(
            name=name, last_version=default, default_version=default, settings=folder.settings
        )
        new: dict[int, Deployment] = {}
        async with AsyncExitStack() as undo:
            holds = undo.enter_context(ExitStack())
            # As with `--model`, this query brings along the tokenizer that lies beside the file.
            query = f"?pooling={folder.options.pooling}" if folder.options.pooling else ""
            for number, path in folder.files.items():
                recipe = recipe_of(await self._keep(f"{path}{query}", holds), folder.options)
                record.versions[number] = Version(
                    recipe=recipe, state="ready", config=folder.config
                )
                deployment = self._unchanged(name, number, recipe)
                if not deployment or deployment.machine.device != machine.device:
                    deployment = Deployment(machine, name, recipe, folder.config)
                    deployment.configure(folder.settings)
                    ended = ServiceError("not_ready", "the model did not load")
                    undo.push_async_callback(deployment.pool.close, ended)
                    # Otherwise it could be unloaded as idle while the next version is built.
                    deployment.pool.set_resident(True)
                    new[number] = deployment
                built = await deployment.load()
                if folder.config:
                    Interface(folder.config, built.signature)
            await self._registry.mount(record, new)
            undo.pop_all()
        self._holds.pop(name, ExitStack()).close()
        self._holds[name] = holds
        for number, deployment in new.items():
            announce(self._machine.metrics, name, number, deployment)

    def _unchanged(self, name: str, number: int, recipe: BuildRecipe) -> Deployment | None:
        model = self._registry.record(name)
        if model and number in model.versions:
            same = model.versions[number].recipe.key() == recipe.key()
            return self._registry.deployment(model, number) if same else None
        return None

    async def _keep(self, source: str, holds: ExitStack) -> UploadManifest:
        files = await self._locate(source)
        upload = UploadManifest.model_validate_json(files.manifest)
        holds.enter_context(self._store.holds.upload(upload.digest()))
        # This comes first, so that no sweep removes a file after it was found to be here.
        await asyncio.to_thread(self._store.keep, upload, {})
        lacking = await asyncio.to_thread(self._store.uploads.lacking, upload)
        async with self._machine.data.scratch() as scratch:
            await asyncio.to_thread(self._store.keep, upload, await files.copy_to(scratch, lacking))
        return upload

    async def _report(self, name: str, error: ServiceError) -> None:
        if name in self._holds:
            log.warning("model %r serves as before, since its folder did not load: %s", name, error)
            return
        log.warning("model %r is unavailable: %s", name, error)
        failure = Failure(code=error.code, message=str(error))
        numbers = [1]
        with suppress(OSError):
            numbers = await asyncio.to_thread(versions_in, self._root / name) or numbers
        failed = {n: Version(recipe=_NO_FILES, state="failed", failure=failure) for n in numbers}
        await self._registry.mount(_MountedModel(name=name, versions=failed), {})


def _explained(fault: Exception) -> ServiceError:
    error = ServiceError.of(fault)
    if isinstance(fault, OSError) and error.status == 500:
        return ServiceError("unusable_file", f"{fault.filename} can't be read: {fault.strerror}")
    return error
