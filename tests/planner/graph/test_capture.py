import pytest

from fuseline_planner.graph import capture
from tests.planner.building import Workshop, layers, normal


@pytest.mark.parametrize("error", [KeyError("axis"), ValueError("shape"), AssertionError()])
def test_an_exception_in_a_rule_is_an_unexpected_fallback_that_costs_its_node_alone(
    tmp_path, monkeypatch, error
):
    def broken(site):
        raise error

    monkeypatch.setitem(capture.RULES, "LayerNormalization", broken)
    shop = Workshop(tmp_path, layers())
    plan = shop.build().plan
    (part,) = (part for part in plan.partitions if part.fallback)
    assert (part.engine, part.operators) == ("capture", ("LayerNormalization",))
    assert repr(error) in part.fallback.message
    assert (plan.counts.unexpected_fallback, plan.counts.applied) == (1, 4)
    assert shop.error({"x": normal(2, 5, 32)}) < 1e-5
