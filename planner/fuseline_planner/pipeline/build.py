"""The way of a model: load, recognise, decide, verify, tune, and write what is to be served."""

import hashlib
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fuseline_kernels.backend import Backend
from fuseline_planner.caching.graph_hash import graph_hash
from fuseline_planner.caching.keys import target_key
from fuseline_planner.caching.plans import PlanCache
from fuseline_planner.caching.protocol import Cache
from fuseline_planner.contract.digest import digest
from fuseline_planner.contract.errors import InvalidOptions
from fuseline_planner.contract.journal import Journal
from fuseline_planner.contract.limits import UNLIMITED, Limits
from fuseline_planner.contract.options import Options
from fuseline_planner.contract.plan import Plan
from fuseline_planner.contract.signature import Signature
from fuseline_planner.decisions.decision import Decisions, work
from fuseline_planner.decisions.policy import Policy
from fuseline_planner.independence.analysis import analyse
from fuseline_planner.loading.load import load_model, spilled
from fuseline_planner.loading.ports import signature_of
from fuseline_planner.pipeline.recognition import recognise
from fuseline_planner.pipeline.settle import report, settle
from fuseline_planner.probes.model_inputs import Sample, typed_sample
from fuseline_planner.probes.sizes import Sizer
from fuseline_planner.tuning.scales import LARGE
from fuseline_planner.verification.feasibility import check_feasible
from fuseline_planner.verification.placement import placement_for
from fuseline_planner.verification.reference import check_runnable
from fuseline_planner.verification.workbench import Workbench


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
    cache: Cache | None = None,
    journal: Path | None = None,
    progress: Callable[[str], None] | None = None,
    limits: Limits = UNLIMITED,
) -> Built:
    """Write model.onnx with its data, plan.json and kernels/*.cubin; or raise a `ModelError`."""
    options.check_target(backend.kind)
    if output.resolve() == model.absolute().parent.resolve():
        raise InvalidOptions("the output folder holds the model, which could be overwritten")
    say = progress or (lambda stage: None)
    with tempfile.TemporaryDirectory(prefix="fuseline-") as scratch:
        say("loading")
        source = spilled(load_model(model, limits), model, Path(scratch))
        signature = signature_of(source)
        feeds = [typed_sample(source, sample, n) for n, sample in enumerate(samples, 1)]

        placement = placement_for(backend, options, threads)
        check_runnable(model, placement, offline=backend.mode == "offline")
        hashed = graph_hash(source, options)

        say("recognising")
        graph, found = recognise(source)
        sizer = Sizer(graph)
        if backend.mode != "offline":
            check_feasible(graph, sizer, limits.tensor_bytes)
        independence = analyse(graph, found, options)
        policy = Policy(backend, options, sizer.assign(LARGE[backend.kind]))
        bench = Workbench(
            model, graph, sizer, policy, placement, Journal(journal), independence.packing
        )

        key = digest(hashed, target_key(backend, threads))
        plans, path = PlanCache(cache, key, policy), output / "model.onnx"
        settled = settle(bench, found.partitions, independence, plans, feeds, path, say)

    plan = report(bench, hashed, settled, found.near_misses)
    _write_cubins(settled.verified.decisions, backend, output / "kernels")
    (output / "plan.json").write_text(plan.model_dump_json(indent=1))
    return Built(plan, signature, plan_cached=settled.plan_cached)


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
