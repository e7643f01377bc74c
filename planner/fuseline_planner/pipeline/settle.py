"""From partitions to final decisions: compile, verify, tune, and time against stock."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from fuseline_planner.caching.plans import PlanCache, TimedModel
from fuseline_planner.contract.errors import quoted
from fuseline_planner.contract.plan import NearMissReport, Plan, Speedup, Verification, work_of
from fuseline_planner.decisions.decision import Decisions, applied, choices
from fuseline_planner.decisions.fused_nodes import declined_together
from fuseline_planner.decisions.policy import compiled
from fuseline_planner.decisions.report import count, describe
from fuseline_planner.decisions.suggestion import suggestion
from fuseline_planner.independence.analysis import Independence
from fuseline_planner.partition import partitions
from fuseline_planner.pipeline.accuracy import within_tolerance
from fuseline_planner.pipeline.cross_check import checked_reference
from fuseline_planner.rewriting.tied_tables import rounded_tables
from fuseline_planner.runtime.sessions import Feeds
from fuseline_planner.tuning.model import tune_model
from fuseline_planner.tuning.partitions import tune_partitions
from fuseline_planner.verification.batching import confirmed
from fuseline_planner.verification.model import Verified, verify_model
from fuseline_planner.verification.partitions import verify_partitions
from fuseline_planner.verification.placement import missing_kernels, require_runnable
from fuseline_planner.verification.workbench import Workbench


@dataclass(frozen=True)
class Settled:
    verified: Verified
    independence: Independence
    speedup: tuple[Speedup, ...]
    plan_cached: bool


def settle(
    bench: Workbench,
    found: Sequence[partitions.Partition],
    independence: Independence,
    plans: PlanCache,
    samples: Sequence[Feeds],
    path: Path,
    say: Callable[[str], None],
) -> Settled:
    """Leave at `path` a model that is right, and that is no slower than stock."""
    say("compiling")
    policy, backend = bench.policy, bench.policy.backend
    defaults = {part: policy.decide(part) for part in found}
    recalled = plans.recall(defaults, samples)
    decisions = compiled(recalled.decisions if recalled else defaults, backend)
    complete = recalled if recalled and recalled.complete else None
    if backend.mode == "offline":
        verified = _unverified(bench, declined_together(decisions), path)
        if not complete:
            plans.keep(decisions, None, samples, None)
        return Settled(verified, independence, (), plan_cached=recalled is not None)

    if missing_kernels(bench.settings):  # a refusal need not wait for verifying and tuning
        bench.write(first := declined_together(decisions), path)
        require_runnable(bench, first, path)

    say("running the source")
    reference = checked_reference(bench, samples).under(independence.padding)
    say("verifying partitions")
    decisions = verify_partitions(bench, decisions)
    # Staged kernels wait on copies to and from the device, so their timings mean nothing.
    measure = policy.options.tuning == "measure" and backend.mode == "direct"
    if measure and not complete:
        say("tuning")
        decisions = tune_partitions(bench, decisions)
    if bench.at_int8:
        say("choosing types")
        decisions = within_tolerance(bench, decisions, reference)
    say("verifying the model")
    verified = verify_model(bench, decisions, reference, path)

    tuned, timed = verified.decisions, None
    as_cached = complete if complete and choices(tuned) == choices(complete.decisions) else None
    speedup = as_cached.speedup if as_cached else None
    # With no input that the source runs, timing would only wait for it to fail again.
    has_rival = bool(reference.groups) and not bench.settings.source_on_cpu
    if speedup is None and measure and applied(tuned) and has_rival:
        say("timing against stock")
        verified, speedup = tune_model(bench, verified, reference, path, samples)
        timed = TimedModel(verified.decisions, speedup)
    independence = confirmed(independence, bench, path, verified, samples)
    if not complete or (as_cached and timed):
        plans.keep(tuned, timed, samples, as_cached)
    return Settled(verified, independence, speedup or (), plan_cached=recalled is not None)


def report(
    bench: Workbench, graph_hash: str, settled: Settled, near_misses: Sequence[partitions.NearMiss]
) -> Plan:
    verified = settled.verified
    described = describe(bench.graph, verified.decisions, bench.policy)
    plan = Plan(
        graph_hash=graph_hash,
        target=bench.policy.backend.name,
        options=bench.policy.options,
        counts=count(bench.graph, verified.decisions, described),
        partitions=tuple(described),
        near_misses=tuple(NearMissReport(**asdict(miss)) for miss in near_misses),
        verification=verified.verification,
        batching=settled.independence.batching,
        padding=settled.independence.padding,
        speedup=settled.speedup,
        runtime=verified.settings.runtime,
        suggestion=suggestion(verified.decisions, work_of(described).total, bench.policy),
    )
    if bench.upload:
        plan = plan.with_note(
            "the reference uses the file's quantised weights, with activations in floating point"
        )
    if applied(verified.decisions):
        for table in rounded_tables(bench.graph.model):
            plan = plan.with_note(f"the tied embedding table {quoted(table)} is stored in 8 bits")
    return plan


def _unverified(bench: Workbench, decisions: Decisions, path: Path) -> Verified:
    bench.write(decisions, path)
    note = f"it was compiled for {bench.policy.backend.name} without a device, and has not run"
    verification = Verification(scope="none", tolerance=bench.tolerance, note=note)
    return Verified(decisions, bench.settings, verification)
