"""The metrics that are read off the registry at each scrape, and so can't go stale."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from fuseline_service.building.device import count_host_gpus
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.models.states import state_of


class Gauges(Collector):
    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._host_gpus = count_host_gpus()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        partitions = GaugeMetricFamily(
            "fuseline_plan_partitions",
            "Partitions in the plans of default and loaded versions.",
            labels=("model", "version", "engine", "state"),
        )
        fallbacks = GaugeMetricFamily(
            "fuseline_plan_fallbacks",
            "Those of them that fell back.",
            labels=("model", "version", "engine", "code", "unexpected"),
        )
        host_nodes = GaugeMetricFamily(
            "fuseline_plan_host_nodes",
            "Nodes of those plans that run on the host, though the device is a card.",
            labels=("model", "version"),
        )
        copies = GaugeMetricFamily(
            "fuseline_plan_host_copies",
            "Copies between the host and the card that each run makes for them.",
            labels=("model", "version"),
        )
        depth = GaugeMetricFamily("fuseline_queue_depth", "Requests waiting.", labels=("model",))
        cache = GaugeMetricFamily(
            "fuseline_kv_cache_bytes",
            "The key-value caches of the workers that generate.",
            labels=("model", "version", "state"),
        )
        waiting: Counter[str] = Counter()
        for model, number, deployment in self._registry.deployments():
            waiting[model.name] += deployment.pool.depth
            # A version that is out of use must not keep an alert firing.
            in_use = number == model.default_version or deployment.pool.loaded
            if not (in_use and deployment.built):
                continue
            parts, version = deployment.built.plan.partitions, (model.name, str(number))
            for kind, count in Counter((part.engine, part.state) for part in parts).items():
                partitions.add_metric((*version, *kind), count)
            for reason, count in Counter(
                (part.engine, part.fallback.code, str(part.fallback.unexpected).lower())
                for part in parts
                if part.fallback
            ).items():
                fallbacks.add_metric((*version, *reason), count)
            if caches := deployment.pool.caches:
                for state in ("used", "reusable", "free"):
                    cache.add_metric((*version, state), sum(getattr(c, state) for c in caches))
            if placement := deployment.built.plan.placement:
                host_nodes.add_metric(version, len(placement.host_nodes))
                copies.add_metric(version, placement.copies)
        for name, count in waiting.items():
            depth.add_metric((name,), count)
        yield from (partitions, fallbacks, host_nodes, copies, depth, cache, self._versions())
        yield GaugeMetricFamily(
            "fuseline_host_gpus", "NVIDIA cards in the host, usable or not.", self._host_gpus
        )

    def _versions(self) -> GaugeMetricFamily:
        versions = GaugeMetricFamily(
            "fuseline_model_versions",
            "Versions by state. A model whose record can't be read counts once, as damaged.",
            labels=("model", "state", "default"),
        )
        counts: Counter[tuple[str, str, str]] = Counter()
        for model, number, deployment in self._registry.deployments():
            state, _ = state_of(model, number, deployment)
            counts[model.name, state, str(number == model.default_version).lower()] += 1
        counts["", "damaged", "true"] = self._registry.damaged_records()
        for labels, count in counts.items():
            versions.add_metric(labels, count)
        return versions
