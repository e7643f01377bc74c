"""The registry's contents, in the API's forms."""

from collections import Counter

from fuseline_planner.contract.plan import Counts
from fuseline_service.api import schemas
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.models.states import state_of


def describe(registry: ModelRegistry, name: str, asked: int | None = None) -> schemas.ModelView:
    model = registry.model(name)
    number = model.number(asked)
    version, deployment = model.versions[number], registry.deployment(model, number)
    state, error = state_of(model, number, deployment)
    devices = dict.fromkeys(deployment.device_of(n).name for n in range(model.settings.workers))
    view = schemas.ModelView(
        name=name,
        version=number,
        state=state,
        error=error,
        device=",".join(devices),
        warnings=version.warnings,
        versions=sorted(model.versions),
        default_version=model.default_version,
        workers=model.settings.workers,
        max_batch_tokens=deployment.machine.budget(model.settings),
        max_queue=model.settings.max_queue,
        timeout_ms=model.settings.timeout_ms,
    )
    usable = version.state == "ready" and not (deployment.unsupported or deployment.pool.failure)
    if usable and (built := deployment.built):
        view.graph_hash, view.counts = built.plan.graph_hash, built.plan.counts
        view.inputs, view.outputs = deployment.signature.inputs, deployment.signature.outputs
        view.tasks = built.plan.text.tasks if built.plan.text else None
        view.speedup = built.plan.speedup
        view.plan_cached = deployment.plan_cached
    if state == "building":
        view.stage = deployment.stage
    return view


def summarise(registry: ModelRegistry) -> schemas.Stats:
    """Sums the counts of each model's default version."""
    counts = Counter(dict.fromkeys(Counts.model_fields, 0))
    fallbacks: Counter[tuple[str, str]] = Counter()
    for model, number, deployment in registry.deployments():
        if number == model.default_version and deployment.built:
            counts.update(deployment.built.plan.counts.model_dump())
            fallbacks.update(deployment.fallbacks)
    cache = registry.machine.metrics.plan_cache
    return schemas.Stats(
        models=len(registry.models()),
        counts=Counts(**counts),
        fallbacks=[
            schemas.FallbackCount(engine=engine, code=code, count=count)
            for (engine, code), count in sorted(fallbacks.items())
        ],
        plan_cache=schemas.CacheCounts(hits=cache["hit"], misses=cache["miss"]),
    )
