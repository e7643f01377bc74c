"""Builds a model: load it, plan it, and write what is to be served."""

import hashlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fuseline_kernels.backend import Backend
from fuseline_planner.caching.graph_hash import graph_hash
from fuseline_planner.caching.protocol import Cache
from fuseline_planner.contract.errors import InvalidOptions
from fuseline_planner.contract.journal import Journal
from fuseline_planner.contract.limits import UNLIMITED, Limits
from fuseline_planner.contract.options import Options
from fuseline_planner.contract.plan import Plan
from fuseline_planner.contract.signature import Signature
from fuseline_planner.decisions.decision import Decisions, work
from fuseline_planner.loading.load import load_model, spilled
from fuseline_planner.loading.ports import signature_of
from fuseline_planner.pipeline.branches import planned_by_branch
from fuseline_planner.pipeline.cross_check import WrongOnCard
from fuseline_planner.pipeline.float_source import needs_float_source
from fuseline_planner.pipeline.generation import with_generation
from fuseline_planner.pipeline.placement import placement_of
from fuseline_planner.pipeline.stages import Planned, Target, analysed, planned
from fuseline_planner.probes.model_inputs import Sample, typed_sample
from fuseline_planner.rewriting.source import REPAIRED, Source, runnable
from fuseline_planner.runtime.sessions import Feeds
from fuseline_planner.text.tasks import text_model
from fuseline_planner.verification.placement import missing_kernels
from fuseline_planner.verification.session_settings import settings_for


@dataclass(frozen=True)
class Built:
    plan: Plan
    signature: Signature
    plan_cached: bool


def build(
    model: Path,
    output: Path,
    *,
    backend: Backend,
    options: Options,
    threads: int,
    samples: Sequence[Sample] = (),
    files: Mapping[str, Path] | None = None,
    cache: Cache | None = None,
    journal: Path | None = None,
    progress: Callable[[str], None] | None = None,
    limits: Limits = UNLIMITED,
    write_graph: bool = False,
) -> Built:
    """Write model.onnx with its data, plan.json and kernels/*.cubin; or raise a `ModelError`.

    `files` are the companion files, by their paths in the exporter's folder.
    """
    options.check_target(backend.kind)
    if output.resolve() == model.absolute().parent.resolve():
        raise InvalidOptions(
            "the output folder holds the model, which could be overwritten; choose another folder"
        )
    settings = settings_for(backend, options, threads)
    say = progress or (lambda stage: None)
    with tempfile.TemporaryDirectory(prefix="fuseline-") as scratch:
        say("loading")
        upload = Source(model, spilled(load_model(model, limits), model, Path(scratch)))
        signature = signature_of(upload.model)
        feeds = [typed_sample(upload.model, sample, n) for n, sample in enumerate(samples, 1)]
        text = text_model(upload, files or {}, options, Path(scratch))
        if options.padding == "auto" and not (text.format and text.format.inputs):
            # Skipping leaves zeros at masked tokens, which only a text task is sure not to read.
            options = options.model_copy(update={"padding": "keep"})
        target = Target(backend, options, settings, limits, cache, Journal(journal), say)
        path = output / "model.onnx"
        result = _planned_with_a_sound_reference(text.source, feeds, path, target)
        text = with_generation(text, result, output, target)
        plan = result.plan.model_copy(update={"text": text.deliver(upload, result.bounds, output)})

    if settings.provider == "cuda" and not target.offline:
        placement = placement_of(path, replace(settings, **plan.runtime.model_dump()))
        plan = plan.model_copy(update={"placement": placement})
    _write_cubins(result.decisions, backend, output / "kernels")
    result.bounds.write(output)
    if write_graph:
        (output / "graph.txt").write_text(result.graph_text(), "utf-8")
    (output / "plan.json").write_text(plan.model_dump_json(indent=1), "utf-8")
    return Built(plan, signature, result.plan_cached)


def _planned_with_a_sound_reference(
    upload: Source, samples: Sequence[Feeds], path: Path, target: Target
) -> Planned:
    """Against the target's own run of the source, or the CPU's where a card can't be trusted."""
    if problem := missing_kernels(target.settings):
        cause = f"ONNX Runtime's own kernels do not run on this card ({problem})"
    else:
        try:
            return _planned(upload, samples, path, target)
        except WrongOnCard as wrong:
            cause = str(wrong)
    settings = replace(target.settings, source_on_cpu=True)
    result = _planned(upload, samples, path, replace(target, settings=settings))
    note = f"the reference was taken on the CPU, because {cause}"
    return replace(result, plan=result.plan.with_note(note))


def _planned(upload: Source, samples: Sequence[Feeds], path: Path, target: Target) -> Planned:
    with tempfile.TemporaryDirectory(prefix="fuseline-") as scratch:
        # The output folder has room for one source, and a worker falls back on that one.
        folder = Path(scratch) if needs_float_source(upload.model, target.options) else path.parent
        source = runnable(upload, target.settings, folder, offline=target.offline)
        hashed = graph_hash(upload.model, target.options)
        whole = analysed(source, path.parent / REPAIRED, target)
        result = planned_by_branch(source, whole.bench, hashed, samples, path, target)
        return result or planned(whole, hashed, samples, path, target)


def _write_cubins(decisions: Decisions, backend: Backend, folder: Path) -> None:
    """They are for inspection: the model holds its own copy of each."""
    for stale in folder.glob("*.cubin"):
        stale.unlink()
    for problem, candidate in work(decisions):
        for bucket in backend.build(problem, candidate).buckets:
            for launch in bucket.launches:
                if launch.code is not None:
                    name = f"{launch.entry}-{hashlib.sha256(launch.code.cubin).hexdigest()[:12]}"
                    folder.mkdir(exist_ok=True)
                    (folder / f"{name}.cubin").write_bytes(launch.code.cubin)
