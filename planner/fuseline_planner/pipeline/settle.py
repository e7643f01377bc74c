"""From partitions to final decisions: compile, verify, tune, and time against stock."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from fuseline_planner.caching.plans import PlanCache
from fuseline_planner.contract.batching import Padding
from fuseline_planner.contract.plan import NearMissReport, Plan, Speedup, Verification
from fuseline_planner.decisions.decision import Decisions, all_declined, applied, choices
from fuseline_planner.decisions.policy import compiled
from fuseline_planner.decisions.report import count, describe
from fuseline_planner.independence.analysis import Independence
from fuseline_planner.partition import partitions
from fuseline_planner.runtime.sessions import Feeds
from fuseline_planner.tuning.model import race_stock, stock_wins
from fuseline_planner.tuning.partitions import tune_partitions
from fuseline_planner.verification.batching import confirmed
from fuseline_planner.verification.model import Verified, verify_model
from fuseline_planner.verification.partitions import verify_partitions
from fuseline_planner.verification.reference import take_reference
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
    say("compiling")
    policy, backend = bench.policy, bench.policy.backend
    defaults = {part: policy.decide(part) for part in found}
    recalled = plans.recall(defaults)
    decisions = compiled(recalled.decisions if recalled else defaults, backend)

    complete = recalled if recalled and recalled.complete else None
    # Staged kernels wait on copies to and from the device, so their timings mean nothing.
    tune = policy.options.tuning == "measure" and backend.mode == "direct" and not complete
    verified, speedup = _verify_and_tune(
        bench, decisions, samples, independence.padding, path, tune, say
    )
    if backend.mode != "offline":
        independence = confirmed(independence, bench, path, verified.placement, samples)
    if complete is None:
        plans.keep(verified.decisions, speedup)
    elif choices(verified.decisions) == choices(complete.decisions):
        speedup = complete.speedup
    return Settled(verified, independence, speedup, plan_cached=recalled is not None)


def report(
    bench: Workbench, graph_hash: str, settled: Settled, near_misses: Sequence[partitions.NearMiss]
) -> Plan:
    verified = settled.verified
    described = describe(bench.graph, verified.decisions, bench.policy)
    return Plan(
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
        runtime=verified.placement.runtime,
    )


def _verify_and_tune(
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
