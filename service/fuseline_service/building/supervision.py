"""Running a build under limits on time and memory, and again after a kernel crashes it."""

import asyncio
import logging
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fuseline_planner.contract.journal import interrupted
from fuseline_planner.contract.limits import Limits
from fuseline_service.building.messages import BuildJob, BuildResult, Stage
from fuseline_service.building.redaction import Redactor
from fuseline_service.errors import ServiceError
from fuseline_service.processes.child import Child, ChildLost, spawn
from fuseline_service.processes.frames import Failed
from fuseline_service.settings import BuildLimits

log = logging.getLogger(__name__)

_ATTEMPTS = 8  # each rules out one more kernel
_POLL_SECONDS = 0.1


OnStage = Callable[[str], None]


async def run_build(
    job: BuildJob, scratch: Path, limits: BuildLimits, on_stage: OnStage = lambda stage: None
) -> BuildResult:
    """The child's temporary files go to `scratch`, where a kill can't strand them."""
    deadline = time.monotonic() + limits.max_build_seconds
    job = replace(job, limits=Limits(limits.max_nodes, limits.max_nesting, limits.max_build_bytes))
    redactor = Redactor([scratch, Path(job.model).parent, *_data_directory(job)])
    environment, attempts = {"TMPDIR": str(scratch)}, 0
    while True:
        async with spawn("fuseline_service.building.build_process", environment) as child:
            try:
                child.send(job)
                answer = await _watch(child, deadline, limits, on_stage)
            except ChildLost:
                answer = _crash(await child.ending())
        if isinstance(answer, BuildResult):
            return replace(answer, plan=await asyncio.to_thread(redactor.plan, answer.plan))
        ours = answer.code in ("build_crashed", "internal_error")
        attempts += 1
        if attempts == _ATTEMPTS or not (ours and interrupted(Path(job.journal))):
            raise ServiceError(answer.code, redactor.sentence(answer.message))
        log.warning("a kernel broke the build, which starts again without it")
        await asyncio.to_thread(shutil.rmtree, job.output, ignore_errors=True)


def _data_directory(job: BuildJob) -> list[Path]:
    return [Path(job.store).parent] if job.store else []


async def follow(
    child: Child, expected: Any, limits: BuildLimits, on_stage: OnStage, too_large: str
) -> Any:
    """The child's next answer, past its stages. `too_large` is a sentence with room for MiB."""
    # Resident memory, because a cap on address space breaks CUDA.
    while await asyncio.to_thread(child.resident_bytes) <= limits.max_build_bytes:
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                told = (await child.receive(expected | Stage | Failed)).message
            if not isinstance(told, Stage):
                return told
            on_stage(told.name)
    said = too_large.format(f"{limits.max_build_bytes / 2**20:,.0f} MiB")
    raise ServiceError("build_limit", f"{said}, or raise FUSELINE_MAX_BUILD_BYTES")


async def _watch(
    child: Child, deadline: float, limits: BuildLimits, on_stage: OnStage
) -> BuildResult | Failed:
    too_large = "the build needed more than {} of memory; give a smaller sample"
    try:
        async with asyncio.timeout(deadline - time.monotonic()):
            answer: BuildResult | Failed = await follow(
                child, BuildResult, limits, on_stage, too_large
            )
    except TimeoutError:
        raise ServiceError(
            "build_limit",
            f"the build took more than {limits.max_build_seconds:g} s; upload with"
            ' {"tuning": "off"}, or raise FUSELINE_MAX_BUILD_SECONDS',
        ) from None
    return answer


def _crash(ending: str) -> Failed:
    # The system ends a process this way when memory runs out, which is no verdict on a kernel.
    if ending == "SIGKILL":
        return Failed("out_of_memory", "the build was killed, most likely for lack of memory")
    return Failed(
        "build_crashed",
        f"the build crashed ({ending}); check that ONNX Runtime alone can load and run the file",
    )
