"""Parses `serve --model`. A child process finds the files, since the service parses no ONNX."""

import logging
import os
import re
from collections.abc import Collection
from functools import partial

from fuseline_service.cli.sources import Source
from fuseline_service.errors import ServiceError
from fuseline_service.models.startup import LocalUpload, StartupModel
from fuseline_service.processes.frames import Message
from fuseline_service.processes.jobs import JobFault, start_job
from fuseline_service.store.records import check_name

log = logging.getLogger(__name__)

_NAMED = re.compile(r"([^=/?]+)=(.+)", re.DOTALL)


class LocateJob(Message, frozen=True):
    source: str


def startup_models(flags: Collection[str]) -> list[StartupModel]:
    """Each flag is [NAME=]SOURCE."""
    models: dict[str, StartupModel] = {}
    for flag in flags:
        named = None if os.path.lexists(flag) else _NAMED.fullmatch(flag)
        source = Source.parse(text := named[2] if named else flag)
        if (name := check_name(named[1] if named else source.default_name)) in models:
            message = f"--model names {name!r} twice; give each its own name, as NAME=SOURCE"
            raise ServiceError("invalid_setting", message)
        models[name] = StartupModel(name, source.options, partial(locate, text))
    return list(models.values())


async def locate(source: str) -> LocalUpload:
    module, say = "fuseline_service.cli.locate_process", partial(log.info, "%s")
    try:
        async with start_job(module, LocateJob(source), on_stage=say) as child:
            found: LocalUpload = await child.receive(LocalUpload)
            return found
    except JobFault as fault:
        raise ServiceError("build_crashed", f"reading its files {fault}") from None
