"""The metrics that are read off the registry at each scrape, and so can't go stale."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from fuseline_service.models.registry import ModelRegistry


class Gauges(Collector):
    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry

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
        depth = GaugeMetricFamily("fuseline_queue_depth", "Requests waiting.", labels=("model",))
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
        for name, count in waiting.items():
            depth.add_metric((name,), count)
        yield from (partitions, fallbacks, depth)
