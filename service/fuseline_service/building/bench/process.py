"""The child that runs a model's source, and then its planned form beside it."""

from pathlib import Path

from fuseline_planner.contract.options import Options
from fuseline_planner.contract.plan import Plan
from fuseline_service.building.bench.messages import BenchJob, BenchResult, ReferencesReady
from fuseline_service.building.messages import BuildResult
from fuseline_service.processes.parent import Parent
from fuseline_service.tensors.samples import read_sample


def _compare(job: BenchJob, parent: Parent) -> BenchResult:
    from fuseline_kernels.targets import select
    from fuseline_planner.tuning.benchmark import Benchmark

    build = job.build
    samples = [read_sample(Path(path), number) for number, path in enumerate(build.samples, 1)]
    options = Options.parse(build.options)
    backend = select(build.target)
    benchmark = Benchmark(Path(build.model), backend, options, build.threads, build.companions)
    references = benchmark.prepare(job.shapes, samples)
    parent.send(ReferencesReady())
    plan = Plan.model_validate_json(parent.receive(BuildResult).message.plan)
    path = Path(build.output, "model.onnx")
    comparison = benchmark.run(references, plan, path, parent.report_stage)
    return BenchResult(comparison.model_dump_json())


def main() -> None:
    parent = Parent()
    parent.do_job(BenchJob, lambda job: _compare(job, parent))


if __name__ == "__main__":
    main()
