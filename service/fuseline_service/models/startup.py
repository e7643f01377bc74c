"""The models that `serve --model` names. Each start uploads those that have changed."""

import asyncio
import logging
import shutil
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from fuseline_planner.contract.errors import ClientError
from fuseline_planner.contract.options import Options
from fuseline_service.errors import ServiceError
from fuseline_service.models.lifecycle import Lifecycle, Rollout
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.processes.frames import Message
from fuseline_service.store.records import UploadManifest
from fuseline_service.threads import to_thread_shielded

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2
_PASSING = ("store_unavailable", "too_many_builds")


class LocalUpload(Message, frozen=True):
    """An upload whose files are on this machine's disk."""

    manifest: bytes
    paths: dict[str, str]  # by digest

    async def copy_to(self, folder: Path, digests: Collection[str]) -> dict[str, Path]:
        """Copy them, because the store hard-links its files and the user may edit the originals."""
        for digest in digests:
            await to_thread_shielded(shutil.copyfile, self.paths[digest], folder / digest)
        return {digest: folder / digest for digest in digests}


@dataclass(frozen=True)
class StartupModel:
    name: str
    options: Options
    locate: Callable[[], Awaitable[LocalUpload]]  # it may download


async def serve_from_the_start(registry: ModelRegistry, models: Sequence[StartupModel]) -> None:
    """Raises `ServiceError` for the first that can't be served."""
    await registry.restored.wait()
    for model in models:
        try:
            await _serve(registry, model)
        except (ServiceError, ClientError, OSError) as fault:
            code = ServiceError.of(fault).code
            raise ServiceError(code, f"--model {model.name} can't be served: {fault}") from None
        registry.awaited.discard(model.name)


async def _serve(registry: ModelRegistry, model: StartupModel) -> None:
    try:
        files = await model.locate()
    except ServiceError as error:
        stored = registry.record(model.name)
        if error.code != "hub_unreachable" or not (stored and stored.default_version):
            raise
        log.warning("model %r: the stored version serves, because %s", model.name, error)
        return
    while True:
        try:
            number = await _upload(registry, model, files)
        except ServiceError as error:
            if error.code not in _PASSING:
                raise
            log.warning("model %r waits, because %s", model.name, error)
            await asyncio.sleep(_RETRY_SECONDS)
        else:
            log.info("model %r: version %d serves", model.name, number)
            return


async def _upload(registry: ModelRegistry, model: StartupModel, files: LocalUpload) -> int:
    lifecycle, upload = Lifecycle(registry), UploadManifest.model_validate_json(files.manifest)
    if number := lifecycle.serving(model.name, upload, model.options):
        return number
    log.info("model %r: storing and planning it", model.name)
    async with registry.machine.data.scratch() as folder:
        copies = await files.copy_to(folder, files.paths)
        rollout = Rollout(wait=True, activate=True)
        return (await lifecycle.upload(model.name, upload, copies, model.options, rollout)).number
