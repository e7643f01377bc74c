"""The child that parses, plans and verifies one model, and may crash doing so."""

import gc
import logging
import resource
from contextlib import suppress
from pathlib import Path

from fuseline_kernels.support import Unavailable
from fuseline_planner.contract.options import Options
from fuseline_service.building.messages import BuildJob, BuildResult
from fuseline_service.errors import ServiceError
from fuseline_service.processes.parent import Parent
from fuseline_service.store.caches import PlanStore
from fuseline_service.store.folder import Folder
from fuseline_service.tensors.samples import read_sample


def _build(job: BuildJob, parent: Parent) -> BuildResult:
    # What the imports make stays, so the collector would search it in vain, now and later.
    gc.disable()
    from fuseline_kernels.targets import select
    from fuseline_planner.pipeline.build import build
    from fuseline_service.building.links import linkable

    gc.freeze()
    gc.enable()
    try:
        backend = select(job.target)
    except Unavailable as obstacle:
        raise ServiceError("device_unavailable", str(obstacle)) from None
    built = build(
        Path(job.model),
        Path(job.output),
        backend=backend,
        options=Options.parse(job.options),
        threads=job.threads,
        samples=[read_sample(Path(path), number) for number, path in enumerate(job.samples, 1)],
        files=job.companions,
        cache=PlanStore(Folder(Path(job.store)), refresh=job.refresh) if job.store else None,
        journal=Path(job.journal),
        progress=parent.report_stage,
        limits=job.limits,
        write_graph=job.write_graph,
    )
    models = (Path(job.model), *Path(job.output).glob("*.onnx"))
    return BuildResult(
        built.plan.model_dump_json(),
        built.signature.model_dump_json(),
        built.plan_cached,
        linkable=job.store is not None and all(map(linkable, models)),
    )


def _prepare() -> None:
    # Their warnings quote a model's names as they are, line breaks and all.
    for library in ("onnx_ir", "onnx_shape_inference"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    with suppress(OSError, ValueError):  # each mapped data file holds a descriptor
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def main() -> None:
    parent = Parent()
    _prepare()
    parent.do_job(BuildJob, lambda job: _build(job, parent))


if __name__ == "__main__":
    main()
