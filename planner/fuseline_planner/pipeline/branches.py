"""Plans each branch of a model that has an If on an input flag, and joins the two."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from fuseline_planner.contract.bounds import Bounds
from fuseline_planner.contract.digest import digest
from fuseline_planner.contract.errors import ModelError, OutOfMemory, Terminated, UnsupportedModel
from fuseline_planner.contract.plan import Fallback, Plan
from fuseline_planner.decisions.branches import joined_plan
from fuseline_planner.loading.load import load_model
from fuseline_planner.loading.weights import save_model
from fuseline_planner.lowering.branches import joined
from fuseline_planner.pipeline.cross_check import checked_reference
from fuseline_planner.pipeline.stages import Analysed, Planned, Target, analysed, planned
from fuseline_planner.probes.model_inputs import model_inputs, shapes_of
from fuseline_planner.probes.requests import timed_run
from fuseline_planner.probes.sizes import Scale
from fuseline_planner.rewriting.branches import branch, find_flag
from fuseline_planner.rewriting.source import Source, runnable
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Feeds, Session
from fuseline_planner.verification.judgement import judge_again
from fuseline_planner.verification.placement import ELSEWHERE, open_planned
from fuseline_planner.verification.reference import Reference
from fuseline_planner.verification.workbench import Workbench

_SCALE = Scale(2, 13, past=6)


def planned_by_branch(
    source: Source,
    whole: Workbench,
    graph_hash: str,
    samples: Sequence[Feeds],
    path: Path,
    target: Target,
) -> Planned | None:
    """None if there is no such If, or if one of its branches would be refused as a model alone."""
    if (flag := find_flag(source.model)) is None:
        return None
    name = flag.name or ""
    with tempfile.TemporaryDirectory(prefix="fuseline-") as scratch:
        folders = {value: Path(scratch, str(value)) for value in (True, False)}
        try:
            branches = {v: _analysed(source, flag, v, folders[v], target) for v in folders}
        except ModelError:
            return None
        if whole.upload:  # its float source still has the rounding that is inside the If
            sources = (load_model(one.bench.source) for one in branches.values())
            save_model(joined(source.model, flag, *sources), whole.source)
        reference = None if target.offline else _reference(whole, name, branches, samples)
        results = {}
        for value, one in branches.items():
            own = [_read_by(one, feeds) for feeds in samples if bool(feeds[name].any()) == value]
            key, built = digest(graph_hash, value), folders[value] / "model.onnx"
            results[value] = planned(one, key, own, built, target)
        if_true, if_false = results[True], results[False]
        plan = joined_plan(graph_hash, name, if_true.plan, if_false.plan)
        if plan.counts.applied:
            models = (ir.load(folder / "model.onnx") for folder in folders.values())
            save_model(joined(source.model, flag, *models), path)
            if reference and (defect := _defect(path, plan, whole, reference)):
                if plan.runtime.source_on_cpu:
                    raise UnsupportedModel(
                        f"{defect.message}, and the source can't run on this card; {ELSEWHERE}"
                    )
                plan = plan.without_kernels(defect)
        if not plan.counts.applied:
            whole.write({}, path)
    return Planned(
        plan,
        if_true.plan_cached and if_false.plan_cached,
        if_true.decisions | if_false.decisions if plan.counts.applied else {},
        Bounds.either(name, if_true=if_true.bounds, if_false=if_false.bounds),
        lambda: "\n".join(
            f"If {name} is {str(value).lower()}:\n{one.graph_text()}"
            for value, one in results.items()
        ),
        whole.source,
        (*if_true.benches, *if_false.benches),
        name,
    )


def _analysed(
    source: Source, flag: ir.Value, value: bool, folder: Path, target: Target
) -> Analysed:
    path = folder / "branch.onnx"
    save_model(branch(source.model, flag, value), path)
    alone = runnable(
        Source(path, load_model(path)), target.settings, folder, offline=target.offline
    )
    return analysed(alone, folder / "unrounded.onnx", target)


def _read_by(one: Analysed, feeds: Feeds) -> Feeds:
    names = {value.name for value in one.bench.graph.model.graph.inputs}
    return {name: array for name, array in feeds.items() if name in names}


def _reference(
    whole: Workbench, flag: str, branches: dict[bool, Analysed], samples: Sequence[Feeds]
) -> Reference:
    """The source's own answers, to the samples and to a made-up request for each branch."""
    made_up = []
    for value, one in branches.items():
        alone = Session(one.bench.source, one.bench.settings.literal())
        if made := one.bench.generator(alone).near(_SCALE):
            shapes = shapes_of(made.feeds)
            rng = np.random.default_rng(0)
            if unread := model_inputs(whole.graph, whole.sizer.read(shapes), rng, shapes):
                made_up.append({**unread, **made.feeds, flag: np.full_like(unread[flag], value)})
        del alone  # one copy of the weights at a time
    return checked_reference(whole, [*samples, *_that_run(whole, made_up)])


def _that_run(whole: Workbench, requests: Sequence[Feeds]) -> list[Feeds]:
    """The requests that the whole source runs: nodes that feed the other branch may fail."""
    source, running = Session(whole.source, whole.settings.literal()), []
    for feeds in requests:
        with suppress(SessionFailure, OutOfMemory, Terminated):
            running.append(timed_run(source, feeds).feeds)
    return running


def _defect(path: Path, plan: Plan, whole: Workbench, reference: Reference) -> Fallback | None:
    """Each branch is verified already, so this finds faults in opening the If and in joining."""
    settings = replace(whole.settings, **plan.runtime.model_dump())
    try:
        judgement = judge_again(whole, open_planned(path, settings), reference, plan.verification)
    except SessionFailure as failure:
        return Fallback.because("execution", f"the joined branches failed: {failure}")
    if judgement.verdict != "disagrees":
        return None
    return Fallback.because(
        "mismatch", f"each branch is correct alone, but once they are joined {judgement.reason}"
    )
