"""Makes one plan of those of a model's two branches."""

from fuseline_planner.contract.batching import Batching
from fuseline_planner.contract.plan import Counts, PartitionPlan, Plan, Runtime, Verification

_SCOPES = ("none", "partitions", "model")


def joined_plan(graph_hash: str, flag: str, if_true: Plan, if_false: Plan) -> Plan:
    plans = (if_true, if_false)
    partitions = [
        *(_in_branch(part, f"'{flag}' is true", 0) for part in if_true.partitions),
        *(
            _in_branch(part, f"'{flag}' is false", len(if_true.partitions))
            for part in if_false.partitions
        ),
    ]
    counts = {name: sum(getattr(p.counts, name) for p in plans) for name in Counts.model_fields}
    reason = f"the input '{flag}' chooses a branch for a whole request, and not for each row"
    return Plan(
        graph_hash=graph_hash,
        target=if_true.target,
        options=if_true.options,
        counts=Counts(**counts),
        partitions=tuple(partitions),
        near_misses=tuple(dict.fromkeys(if_true.near_misses + if_false.near_misses)),
        verification=_weaker(if_true.verification, if_false.verification),
        batching=Batching(enabled=False, reason=reason),
        speedup=if_true.speedup + if_false.speedup,
        suggestion=if_true.suggestion or if_false.suggestion,
        runtime=Runtime(
            provider=if_true.runtime.provider,
            tf32=all(plan.runtime.tf32 for plan in plans),
            ort_fusions=all(plan.runtime.ort_fusions for plan in plans),
            source_on_cpu=any(plan.runtime.source_on_cpu for plan in plans),
        ),
    )


def _in_branch(part: PartitionPlan, condition: str, first_id: int) -> PartitionPlan:
    changes = {
        "id": first_id + part.id,
        "reads": tuple(first_id + other for other in part.reads),
        "note": "; ".join(filter(None, [f"it runs when {condition}", part.note])),
    }
    return part.model_copy(update=changes)


def _weaker(a: Verification, b: Verification) -> Verification:
    def worst(*figures: float | None) -> float | None:
        return max((figure for figure in figures if figure is not None), default=None)

    return Verification(
        scope=min(a.scope, b.scope, key=_SCOPES.index),
        relative_error=worst(a.relative_error, b.relative_error),
        noise_floor=worst(a.noise_floor, b.noise_floor),
        tolerance=max(a.tolerance, b.tolerance),
        shapes=a.shapes + b.shapes,
        note="; ".join(dict.fromkeys(filter(None, [a.note, b.note]))) or None,
    )
