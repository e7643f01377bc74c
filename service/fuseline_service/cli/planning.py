"""`fuseline plan`: the service's build, under its limits, on a local file."""

import asyncio
import shutil
import tempfile
from pathlib import Path

from fuseline_planner.options import Options
from fuseline_planner.plan import Plan
from fuseline_service.building.messages import Build
from fuseline_service.building.supervision import run_build
from fuseline_service.errors import ServiceError
from fuseline_service.settings import BuildLimits


def plan_file(
    model: Path, target: str, options: str | None, samples: list[Path], output: Path | None
) -> Plan:
    for path in (model, *samples):
        if not path.is_file():
            raise ServiceError("invalid_request", f"there is no file {path}")
    if output:
        _check_output(output, model)
    limits = BuildLimits.read()
    with tempfile.TemporaryDirectory(prefix="fuseline-") as scratch:
        job = Build(
            model=str(model.absolute()),
            samples=[str(path.absolute()) for path in samples],
            output=str(Path(scratch, "built")),
            journal=str(Path(scratch, "journal")),
            target=target,
            options=Options.parse(options).model_dump_json(),
            threads=limits.threads,
        )
        built = asyncio.run(run_build(job, Path(scratch), limits))
        if output:
            _deliver(Path(job.output), output)
    return Plan.model_validate_json(built.plan)


def _check_output(output: Path, model: Path) -> None:
    """Only an earlier plan's files may be replaced, never a model of the user's."""
    if output.exists() and not output.is_dir():
        fault = "is a file"
    elif output.resolve() == model.absolute().parent.resolve():
        fault = "holds the source model"
    elif any(output.glob("model.onnx*")) and not (output / "plan.json").exists():
        fault = "holds a model that `fuseline plan` did not write"
    else:
        return
    raise ServiceError("invalid_request", f"--output {output} {fault}; give another folder")


def _deliver(built: Path, output: Path) -> None:
    if (output / "plan.json").exists():
        for stale in (*output.glob("model.onnx.data"), *output.glob("kernels/*.cubin")):
            stale.unlink()
    shutil.copytree(built, output, dirs_exist_ok=True)
