"""Runs the checks to their end, in a new child after each that crashes or hangs."""

import os
import tempfile
from collections.abc import Callable

from fuseline_service.building.doctor.messages import (
    ChecksFinished,
    CheckStarted,
    DoctorJob,
    Finding,
)
from fuseline_service.errors import ServiceError
from fuseline_service.processes.jobs import JobFault, start_job

_CHECK_SECONDS = 600  # one of them compiles every kernel


async def run_checks(device: str, found: Callable[[Finding], None]) -> None:
    job = DoctorJob(device, {})

    def record(finding: Finding) -> None:
        job.known[finding.name] = finding.status
        found(finding)

    # Without a shared cache, each new child would compile all the remaining kernels again.
    with tempfile.TemporaryDirectory(prefix="fuseline-triton-") as cache:
        cache = os.environ.get("TRITON_CACHE_DIR", cache)
        while not await _run_child(job, record, cache):
            pass


async def _run_child(job: DoctorJob, record: Callable[[Finding], None], cache: str) -> bool:
    """Whether it finished. If not, one more check is known, so the next child gets further."""
    module, started = "fuseline_service.building.doctor.process", None
    try:
        async with start_job(module, job, environment={"TRITON_CACHE_DIR": cache}) as child:
            while True:
                match await child.receive(CheckStarted | Finding | ChecksFinished, _CHECK_SECONDS):
                    case ChecksFinished():
                        return True
                    case CheckStarted() as check:
                        started = check
                    case Finding() as finding:
                        record(finding)
                        # A fault on a card spoils all that its process does afterwards.
                        if finding.status == "failed":
                            return False
    except JobFault as fault:
        if started is None or started.name in job.known:
            message = f"the checking process {fault}; reinstall Fuseline"
            raise ServiceError("internal_error", message) from None
        record(Finding(started.name, "failed", f"the check {fault}", started.remedy))
        return False
