"""Runs the checks to their end, in a new child after each that crashes or hangs."""

import asyncio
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
from fuseline_service.processes.child import ChildLost, spawn

_CHECK_SECONDS = 600  # one of them compiles every kernel


async def run_checks(device: str, found: Callable[[Finding], None]) -> None:
    job = DoctorJob(device, {})

    def record(finding: Finding) -> None:
        job.known[finding.name] = finding.status
        found(finding)

    # Without it, each new child would compile all the remaining kernels again.
    with tempfile.TemporaryDirectory(prefix="fuseline-triton-") as cache:
        cache = os.environ.get("TRITON_CACHE_DIR", cache)
        while not await _run_child(job, record, cache):
            pass


async def _run_child(job: DoctorJob, record: Callable[[Finding], None], cache: str) -> bool:
    """Whether it finished. If not, one more check is known, so the next child gets further."""
    began = None
    async with spawn(
        "fuseline_service.building.doctor.process", {"TRITON_CACHE_DIR": cache}
    ) as child:
        try:
            child.send(job)
            while True:
                async with asyncio.timeout(_CHECK_SECONDS):
                    message = (await child.receive(CheckStarted | Finding | ChecksFinished)).message
                if isinstance(message, ChecksFinished):
                    return True
                if isinstance(message, CheckStarted):
                    began = message
                    continue
                record(message)
                if message.status == "failed":
                    return False  # a fault on a card spoils all that its process does afterwards
        except ChildLost:
            fault = f"crashed ({await child.ending()})"
        except TimeoutError:
            fault = f"did not end in {_CHECK_SECONDS} s"
    if began is None or began.name in job.known:
        raise ServiceError("internal_error", f"the checking process {fault}; reinstall Fuseline")
    record(Finding(began.name, "failed", f"the check {fault}", began.remedy))
    return False
