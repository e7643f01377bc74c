"""The stages that one graph goes through: recognise, analyse, decide, verify and tune."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fuseline_kernels.backend import Backend
from fuseline_planner.bounds.find import find_bounds
from fuseline_planner.caching.keys import target_key
from fuseline_planner.caching.plans import PlanCache
from fuseline_planner.caching.protocol import Cache
from fuseline_planner.contract.bounds import Bounds
from fuseline_planner.contract.digest import digest
from fuseline_planner.contract.journal import Journal
from fuseline_planner.contract.limits import Limits
from fuseline_planner.contract.options import Options
from fuseline_planner.contract.plan import Plan
from fuseline_planner.decisions.decision import Decisions
from fuseline_planner.decisions.policy import Policy
from fuseline_planner.graph.printing import format_graph
from fuseline_planner.independence.analysis import Independence, analyse
from fuseline_planner.independence.packing import REAL_TOKENS
from fuseline_planner.partition.partitions import Partitioning
from fuseline_planner.pipeline.recognition import recognise
from fuseline_planner.pipeline.settle import report, settle
from fuseline_planner.probes.sizes import Sizer
from fuseline_planner.rewriting.source import Source
from fuseline_planner.runtime.sessions import Feeds, SessionSettings
from fuseline_planner.tuning.scales import LARGE
from fuseline_planner.verification.feasibility import check_feasible
from fuseline_planner.verification.workbench import Workbench


@dataclass(frozen=True)
class Target:
    """What a model is planned for, and with what."""

    backend: Backend
    options: Options
    settings: SessionSettings
    limits: Limits
    cache: Cache | None
    journal: Journal
    say: Callable[[str], None]

    @property
    def offline(self) -> bool:
        return self.backend.mode == "offline"


@dataclass(frozen=True)
class Analysed:
    bench: Workbench
    found: Partitioning
    independence: Independence


@dataclass(frozen=True)
class Planned:
    plan: Plan
    plan_cached: bool
    decisions: Decisions
    bounds: Bounds
    graph_text: Callable[[], str]


def analysed(source: Source, target: Target) -> Analysed:
    target.say("recognising")
    graph, found = recognise(source.model, target.backend.kind)
    sizer = Sizer(graph)
    if not target.offline:
        check_feasible(graph, sizer, target.limits.tensor_bytes)
    independence = analyse(graph, found, target.options)
    if packing := independence.packing:
        found = Partitioning(packing.partitions, found.near_misses)
        sizer = Sizer(graph, {str(REAL_TOKENS): packing.batch * packing.tokens})
    large = LARGE[target.backend.kind]
    typical = next(sizer.attempts(large, ()), sizer.assign(large))  # that the model can take
    policy = Policy(target.backend, target.options, typical)
    bench = Workbench(source.path, graph, sizer, policy, target.settings, target.journal, packing)
    return Analysed(bench, found, independence)


def planned(
    model: Analysed, graph_hash: str, samples: Sequence[Feeds], path: Path, target: Target
) -> Planned:
    """Writes the model that is to be served to `path`."""
    bench, partitions = model.bench, model.found.partitions
    threads, source_on_cpu = target.settings.threads, target.settings.source_on_cpu
    key = digest(graph_hash, target_key(target.backend, threads, source_on_cpu=source_on_cpu))
    plans = PlanCache(target.cache, key, bench.policy)
    settled = settle(bench, partitions, model.independence, plans, samples, path, target.say)
    return Planned(
        report(bench, graph_hash, settled, model.found.near_misses),
        settled.plan_cached,
        settled.verified.decisions,
        find_bounds(bench.graph),
        lambda: format_graph(bench.graph, partitions),
    )
