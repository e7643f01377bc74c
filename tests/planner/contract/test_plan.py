import pytest
from pydantic import ValidationError

from fuseline_planner.contract.plan import Fallback, PartitionPlan, Plan
from tests.planner.building import Workshop, layers

REASON = Fallback.because("policy", "it is disabled")


@pytest.mark.parametrize(
    "fields",
    [
        {"engine": "attention", "state": "analyzed"},
        {"engine": "portable", "state": "fallback", "fallback": REASON},
        {"engine": "attention", "state": "fallback"},
        {"engine": "attention", "state": "inherited", "fallback": REASON},
        {"engine": "attention", "state": "applied"},
    ],
)
def test_a_partition_in_no_proper_state_is_refused(fields):
    with pytest.raises(ValidationError):
        PartitionPlan(id=0, nodes=["a"], **fields)


def test_only_a_defect_of_ours_is_unexpected():
    assert Fallback.because("mismatch", "wrong").unexpected
    assert not Fallback.because("accuracy", "coarse").unexpected
    with pytest.raises(ValidationError):
        Fallback(code="slower", message="slow", unexpected=True)


def test_the_written_plan_reads_back_and_checks_its_counts(tmp_path):
    shop = Workshop(tmp_path, layers())
    plan = shop.build().plan
    assert Plan.model_validate_json((shop.output / "plan.json").read_text()) == plan
    counts = plan.counts
    assert (counts.source_operations, counts.applied, counts.virtual_values) == (11, 5, 6)
    assert plan.batching.enabled
    tampered = plan.model_dump()
    tampered["counts"]["applied"] += 1
    with pytest.raises(ValidationError, match=r"counts\.applied is 6"):
        Plan.model_validate(tampered)


def test_the_work_share_is_that_of_the_applied_partitions(tmp_path):
    plan = Workshop(tmp_path, layers()).build(disabled_engines=["residual_norm"]).plan
    [norm] = (part.flops for part in plan.partitions if part.state == "fallback")
    total = sum(part.flops for part in plan.partitions)
    assert 0 < norm < total / 100
    assert plan.model_dump()["work_share"] == round(1 - norm / total, 4)
    assert plan.without_kernels(REASON).work_share == 0


def test_a_plan_of_the_last_release_reads_and_claims_no_share_or_verdict(tmp_path):
    old = Workshop(tmp_path, layers()).build().plan.model_dump(exclude={"work_share"})
    del old["placement"], old["runtime"]["source_on_cpu"]
    for part in old["partitions"]:
        del part["flops"]
    old["speedup"] = [{"shapes": {"x": [1, 16, 32]}, "stock_ms": 2, "planned_ms": 1}]
    plan = Plan.model_validate(old)
    assert (plan.work_share, plan.speedup[0].noise, plan.speedup[0].verdict) == (None, None, None)
    assert (plan.placement, plan.runtime.source_on_cpu) == (None, False)
