"""Runs the source on each case, then builds and compares, so that a wrong shape fails early."""

from pathlib import Path

from fuseline_planner.contract.comparison import Comparison
from fuseline_service.building.bench.messages import BenchJob, BenchResult, ReferencesReady
from fuseline_service.building.supervision import run_build
from fuseline_service.errors import ServiceError
from fuseline_service.processes.jobs import JobCrashed, JobTooLarge, OnStage, start_job
from fuseline_service.settings import BuildLimits


async def run_bench(
    job: BenchJob, scratch: Path, limits: BuildLimits, on_stage: OnStage
) -> Comparison:
    on_stage("trying the inputs")
    try:
        async with start_job(
            "fuseline_service.building.bench.process",
            job,
            environment={"TMPDIR": str(scratch)},
            max_bytes=limits.max_build_bytes,
            on_stage=on_stage,
        ) as child:
            await child.receive(ReferencesReady)
            child.send(await run_build(job.build, scratch, limits, on_stage))
            result: BenchResult = await child.receive(BenchResult)
    except JobTooLarge as fault:
        remedy = "give smaller shapes, or raise FUSELINE_MAX_BUILD_BYTES"
        raise ServiceError("build_limit", f"the comparison {fault}; {remedy}") from None
    except JobCrashed as fault:
        raise ServiceError(
            "build_crashed",
            f"running the model ended in a crash ({fault.ending}); check that ONNX"
            " Runtime alone can run it at these shapes, and that they fit in memory",
        ) from None
    return Comparison.model_validate_json(result.comparison)
