"""Running a build under limits on time and memory, and again after a kernel crashes it."""

import asyncio
import logging
import shutil
import time
from pathlib import Path

from msgspec.structs import replace

from fuseline_planner.contract.journal import interrupted
from fuseline_planner.contract.limits import Limits
from fuseline_service.building.messages import BuildJob, BuildResult
from fuseline_service.building.redaction import Redactor
from fuseline_service.errors import ServiceError
from fuseline_service.processes.jobs import JobCrashed, JobTimedOut, JobTooLarge, OnStage, start_job
from fuseline_service.settings import BuildLimits

log = logging.getLogger(__name__)

_ATTEMPTS = 8  # each rules out one more kernel


async def run_build(
    job: BuildJob, scratch: Path, limits: BuildLimits, on_stage: OnStage = lambda stage: None
) -> BuildResult:
    """The child's temporary files go to `scratch`, where a kill can't strand them."""
    deadline = time.monotonic() + limits.max_build_seconds
    job = replace(job, limits=Limits(limits.max_nodes, limits.max_nesting, limits.max_build_bytes))
    redactor = Redactor([scratch, Path(job.model).parent, *_data_directory(job)])
    attempts = 0
    while True:
        try:
            result = await _attempt(job, scratch, deadline, limits, on_stage)
        except ServiceError as error:
            ours = error.code in ("build_crashed", "internal_error")
            attempts += 1
            if attempts == _ATTEMPTS or not (ours and interrupted(Path(job.journal))):
                raise ServiceError(error.code, redactor.sentence(str(error))) from None
        else:
            return replace(result, plan=await asyncio.to_thread(redactor.plan, result.plan))
        log.warning("a kernel crashed the build; the build restarts without that kernel")
        await asyncio.to_thread(shutil.rmtree, job.output, ignore_errors=True)


def _data_directory(job: BuildJob) -> list[Path]:
    return [Path(job.store).parent] if job.store else []


async def _attempt(
    job: BuildJob, scratch: Path, deadline: float, limits: BuildLimits, on_stage: OnStage
) -> BuildResult:
    try:
        async with start_job(
            "fuseline_service.building.build_process",
            job,
            environment={"TMPDIR": str(scratch)},
            max_bytes=limits.max_build_bytes,
            on_stage=on_stage,
        ) as child:
            result: BuildResult = await child.receive(BuildResult, deadline - time.monotonic())
            return result
    except JobTimedOut:
        raise ServiceError(
            "build_limit",
            f"the build took more than {limits.max_build_seconds:g} s; upload with"
            ' {"tuning": "off"}, or raise FUSELINE_MAX_BUILD_SECONDS',
        ) from None
    except JobTooLarge as fault:
        remedy = "give a smaller sample, or raise FUSELINE_MAX_BUILD_BYTES"
        raise ServiceError("build_limit", f"the build {fault}; {remedy}") from None
    except JobCrashed as fault:
        # The system ends a process this way when memory runs out, which is no verdict on a kernel.
        if fault.ending == "SIGKILL":
            message = "the build was killed, most likely for lack of memory"
            raise ServiceError("out_of_memory", message) from None
        remedy = "check that ONNX Runtime alone can load and run the file"
        raise ServiceError("build_crashed", f"the build {fault}; {remedy}") from None
