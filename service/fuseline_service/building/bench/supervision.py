"""Trying the cases, building, and comparing: in that order, so that a wrong shape fails at once."""

from pathlib import Path
from typing import Any

from fuseline_planner.tuning.results import Comparison
from fuseline_service.building.bench.messages import BenchJob, BenchResult, ReferencesReady
from fuseline_service.building.supervision import OnStage, follow, run_build
from fuseline_service.errors import ServiceError
from fuseline_service.processes.child import Child, ChildLost, spawn
from fuseline_service.processes.frames import Failed
from fuseline_service.settings import BuildLimits


async def run_bench(
    job: BenchJob, scratch: Path, limits: BuildLimits, on_stage: OnStage
) -> Comparison:
    async with spawn("fuseline_service.building.bench.process", {"TMPDIR": str(scratch)}) as child:
        try:
            on_stage("trying the inputs")
            child.send(job)
            await _next(child, ReferencesReady, limits, on_stage)
            child.send(await run_build(job.build, scratch, limits, on_stage))
            compared = await _next(child, BenchResult, limits, on_stage)
        except ChildLost:
            raise ServiceError(
                "build_crashed",
                f"running the model ended in a crash ({await child.ending()}); check that ONNX"
                " Runtime alone can run it at these shapes, and that they fit in memory",
            ) from None
    return Comparison.model_validate_json(compared.comparison)


async def _next(child: Child, expected: Any, limits: BuildLimits, on_stage: OnStage) -> Any:
    too_large = "the comparison needed more than {} of memory; give smaller shapes"
    if isinstance(told := await follow(child, expected, limits, on_stage, too_large), Failed):
        raise told.error()
    return told
