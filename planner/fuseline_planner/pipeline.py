"""The way of a model: load, recognise, decide, verify, tune, and write what is to be served."""

import hashlib
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from fuseline_kernels.backend import Backend
from fuseline_planner.batching.analysis import analyse
from fuseline_planner.batching.confirmation import confirmed
from fuseline_planner.caching.graph_hash import graph_hash
from fuseline_planner.caching.keys import digest, target_key
from fuseline_planner.caching.plans import PlanCache
from fuseline_planner.caching.protocol import Cache
from fuseline_planner.decisions import report
from fuseline_planner.decisions.decision import Decisions, all_declined, applied, choices, work
from fuseline_planner.decisions.policy import Policy, compiled
from fuseline_planner.errors import InvalidOptions
from fuseline_planner.limits import UNLIMITED, Limits
from fuseline_planner.loading.load import load_model, spilled
from fuseline_planner.loading.ports import signature_of
from fuseline_planner.options import Options
from fuseline_planner.plan import NearMiss, Padding, Plan, Speedup, Verification
from fuseline_planner.probes.model_inputs import Sample, typed_sample
from fuseline_planner.probes.sizes import Sizer
from fuseline_planner.recognition import recognise
from fuseline_planner.runtime.sessions import Feeds
from fuseline_planner.signature import Signature
from fuseline_planner.tuning.model import race_stock, stock_wins
from fuseline_planner.tuning.partitions import tune_partitions
from fuseline_planner.tuning.scales import LARGE
from fuseline_planner.verification.feasibility import check_feasible
from fuseline_planner.verification.journal import Journal
from fuseline_planner.verification.model import Verified, verify_model
from fuseline_planner.verification.partitions import verify_partitions
from fuseline_planner.verification.reference import check_runnable, take_reference
from fuseline_planner.verification.workbench import Workbench, placement_for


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
        shown = analyse(graph, found, options)
        policy = Policy(backend, options, sizer.assign(LARGE[backend.kind]))
        bench = Workbench(model, graph, sizer, policy, placement, Journal(journal), shown.packing)

        say("compiling")
        plans = PlanCache(cache, digest(hashed, target_key(backend, threads)), policy)
        defaults = {part: policy.decide(part) for part in found.partitions}
        recalled = plans.recall(defaults)
        decisions = compiled(recalled.decisions if recalled else defaults, backend)

        settled = recalled if recalled and recalled.complete else None
        # Staged kernels wait on copies to and from the device, so their timings mean nothing.
        tune = options.tuning == "measure" and backend.mode == "direct" and not settled
        path = output / "model.onnx"
        verified, speedup = _settle(bench, decisions, feeds, shown.padding, path, tune, say)
        if backend.mode != "offline":
            shown = confirmed(shown, bench, path, verified.placement, feeds)
        if settled is None:
            plans.keep(verified.decisions, speedup)
        elif choices(verified.decisions) == choices(settled.decisions):
            speedup = settled.speedup

    described = report.describe(graph, verified.decisions, policy)
    plan = Plan(
        graph_hash=hashed,
        target=backend.name,
        options=options,
        counts=report.count(graph, verified.decisions, described),
        partitions=tuple(described),
        near_misses=tuple(NearMiss(**asdict(miss)) for miss in found.near_misses),
        verification=verified.verification,
        batching=shown.batching,
        padding=shown.padding,
        speedup=speedup,
        runtime=verified.placement.runtime,
    )
    _write_cubins(verified.decisions, backend, output / "kernels")
    (output / "plan.json").write_text(plan.model_dump_json(indent=1))
    return Built(plan, signature, plan_cached=recalled is not None)


def _settle(
    bench: Workbench,
    decisions: Decisions,
    samples: Sequence[Feeds],
    padding: Padding | None,
    path: Path,
    tune: bool,
    say: Callable[[str], None],
) -> tuple[Verified, tuple[Speedup, ...]]:
    """Leave at `path` a model that is right, and that is no slower than stock."""
    if bench.policy.backend.mode == "offline":
        bench.write(decisions, path)
        note = f"it was compiled for {bench.policy.backend.name} without a device, and has not run"
        unverified = Verification(scope="none", tolerance=bench.tolerance, note=note)
        return Verified(decisions, bench.placement, unverified), ()

    say("running the source")
    reference = take_reference(bench, samples).under(padding)
    say("verifying partitions")
    decisions = verify_partitions(bench, decisions)
    if tune:
        say("tuning")
        decisions = tune_partitions(bench, decisions)
    say("verifying the model")
    verified = verify_model(bench, decisions, reference, path)
    # With no input that the source runs, a race would only wait for it to fail again.
    if not (tune and applied(verified.decisions) and (samples or reference.groups)):
        return verified, ()

    say("timing against stock")
    laps = race_stock(bench, verified, path, samples)
    if stock_wins(laps) and not bench.packing:  # what skipping saves depends on the traffic
        reason = "stock ONNX Runtime ran the whole model faster than the planned one"
        stock = all_declined(verified.decisions, "slower", reason)
        verified = verify_model(bench, stock, reference, path)
    return verified, tuple(one.speedup for one in laps)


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
