"""The stages that one graph goes through: recognise, analyse, decide, verify and tune."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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
from fuseline_planner.pipeline.accuracy import TablesTooCoarse
from fuseline_planner.pipeline.float_source import needs_float_source, write_float_source
from fuseline_planner.pipeline.recognition import recognise
from fuseline_planner.pipeline.settle import report, settle
from fuseline_planner.probes.sizes import Sizer
from fuseline_planner.rewriting.source import Source
from fuseline_planner.rewriting.tied_tables import rounded_tables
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
    source: Source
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
    source: Path  # that it was verified against
    benches: tuple[Workbench, ...]  # one for each branch
    flag: str | None = None  # the input that chooses the branch


def analysed(source: Source, float_source: Path, target: Target) -> Analysed:
    """Where the options replace the file's own rounding, the file without it goes to that path."""
    model = _analysed(source, target, rounds_tables=target.options.precision == "int8")
    if not needs_float_source(source.model, target.options):
        return model
    graph = model.bench.graph
    if rounded_tables(graph.model):
        graph, _ = recognise(source.model, target.backend.kind, rounds_activations=False)
    write_float_source(graph, target.backend, float_source)
    return replace(model, bench=replace(model.bench, source=float_source, upload=source.path))


def _analysed(source: Source, target: Target, *, rounds_tables: bool) -> Analysed:
    target.say("recognising")
    graph, found = recognise(
        source.model,
        target.backend.kind,
        rounds_activations=target.options.precision != "int8",
        rounds_tables=rounds_tables,
    )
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
    return Analysed(source, bench, found, independence)


def planned(
    model: Analysed, graph_hash: str, samples: Sequence[Feeds], path: Path, target: Target
) -> Planned:
    """Writes the model that is to be served to `path`."""
    try:
        return _planned(model, graph_hash, samples, path, target)
    except TablesTooCoarse:
        again = _analysed(model.source, target, rounds_tables=False)
    bench = replace(again.bench, source=model.bench.source, upload=model.bench.upload)
    return _planned(replace(again, bench=bench), graph_hash, samples, path, target)


def _planned(
    model: Analysed, graph_hash: str, samples: Sequence[Feeds], path: Path, target: Target
) -> Planned:
    bench, partitions = model.bench, model.found.partitions
    threads, source_on_cpu = target.settings.threads, target.settings.source_on_cpu
    key = digest(graph_hash, target_key(target.backend, threads, source_on_cpu=source_on_cpu))
    if tables := rounded_tables(bench.graph.model):  # which depends on the weights
        key = digest(key, len(tables))
    plans = PlanCache(target.cache, key, bench.policy)
    settled = settle(bench, partitions, model.independence, plans, samples, path, target.say)
    return Planned(
        report(bench, graph_hash, settled, model.found.near_misses),
        settled.plan_cached,
        settled.verified.decisions,
        find_bounds(bench.graph),
        lambda: format_graph(bench.graph, partitions),
        bench.source,
        (bench,),
    )
