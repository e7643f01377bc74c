"""Builds a local file for `plan` and `bench`, as the service would and under the same limits."""

import asyncio
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from fuseline_planner.contract.comparison import Comparison
from fuseline_planner.contract.options import Options
from fuseline_planner.contract.plan import Plan
from fuseline_service.building.bench.messages import BenchJob
from fuseline_service.building.bench.supervision import run_bench
from fuseline_service.building.device import choose_devices
from fuseline_service.building.messages import BuildJob
from fuseline_service.building.supervision import run_build
from fuseline_service.cli.data_files import loadable
from fuseline_service.cli.exports import ModelFiles
from fuseline_service.cli.parameters import check_files
from fuseline_service.cli.progress import status_line
from fuseline_service.cli.sources import Source
from fuseline_service.errors import ServiceError
from fuseline_service.settings import BuildLimits

_GRAPH = "graph.txt"
# Not every build writes these, and an earlier plan's would be taken for the new one's.
_OPTIONAL_FILES = (
    "model.onnx.data",
    "source.onnx",
    "source.onnx.data",
    "bounds.json",
    "step.json",
    "step.onnx",
    "step.onnx.data",
    "text.json",
    "text.tokenizer.json",
    "kernels/*.cubin",
    _GRAPH,
)


def plan_file(
    source: Source,
    target: str,
    samples: list[Path],
    output: Path | None,
    graph: bool,
) -> tuple[Plan, list[str]]:
    """The plan, and the lines of the semantic graph if that is asked for."""
    files = source.locate()
    if output:
        _check_output(output, files.model)
    limits = BuildLimits.read()
    with (
        status_line() as status,
        _job(files, target, source.options, samples, limits) as (job, scratch),
    ):
        job = replace(job, write_graph=graph)
        built = asyncio.run(run_build(job, scratch, limits, status.stage))
        lines = Path(job.output, _GRAPH).read_text("utf-8").splitlines() if graph else []
        if output:
            _deliver(Path(job.output), output)
    return Plan.model_validate_json(built.plan), lines


def bench_file(
    source: Source,
    target: str,
    samples: list[Path],
    shapes: list[dict[str, list[int]]],
) -> Comparison:
    files, limits = source.locate(), BuildLimits.read()
    with (
        status_line() as status,
        _job(files, target, source.options, samples, limits) as (job, scratch),
    ):
        return asyncio.run(run_bench(BenchJob(job, shapes), scratch, limits, status.stage))


@contextmanager
def _job(
    files: ModelFiles, target: str, options: Options, samples: list[Path], limits: BuildLimits
) -> Iterator[tuple[BuildJob, Path]]:
    check_files(*samples)
    policy = options.for_upload(has_companions=bool(files.companions))
    if re.fullmatch(r"cuda(:[0-9]+)?", target):
        # A build takes ONNX Runtime's CUDA provider for granted, as the service checks it at start.
        asyncio.run(choose_devices(target, limits.threads))
    with tempfile.TemporaryDirectory(prefix="fuseline-") as scratch:
        job = BuildJob(
            model=str(loadable(files.model, Path(scratch, "source")).absolute()),
            samples=[str(path.absolute()) for path in samples],
            files={name: str(path.absolute()) for name, path in files.companions.items()},
            output=str(Path(scratch, "built")),
            journal=str(Path(scratch, "journal")),
            target=target,
            options=policy.model_dump_json(),
            threads=limits.threads,
        )
        yield job, Path(scratch)


def _check_output(output: Path, model: Path) -> None:
    """Only an earlier plan's files may be replaced, never a model of the user's."""
    if output.exists() and not output.is_dir():
        fault = "is a file"
    elif output.resolve() == model.absolute().parent.resolve():
        fault = "holds the source model"
    elif (
        any(any(output.glob(name)) for name in ("model.onnx*", "source.onnx*"))
        and not (output / "plan.json").exists()
    ):
        fault = "holds a model that `fuseline plan` did not write"
    else:
        return
    raise ServiceError("invalid_request", f"--output {output} {fault}; give another folder")


def _deliver(built: Path, output: Path) -> None:
    if (output / "plan.json").exists():
        for pattern in _OPTIONAL_FILES:
            for stale in output.glob(pattern):
                stale.unlink()
    shutil.copytree(built, output, dirs_exist_ok=True)
