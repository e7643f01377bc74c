from dataclasses import replace

import pytest

from fuseline_kernels.cpu.backend import CpuBackend
from fuseline_planner.pipeline import settle
from fuseline_planner.tuning import model, partitions
from tests.planner.building import Workshop, layers, normal, outcomes
from tests.planner.faulty import Slow, is_middle

X = {"x": normal(2, 5, 32)}


@pytest.fixture(autouse=True)
def short_timings(monkeypatch):
    for module in (model, partitions):
        monkeypatch.setattr(module, "_TIMING_SECONDS", 0.01)
    monkeypatch.setitem(partitions.BUDGET_SECONDS, "cpu", 600)


def test_a_kernel_that_is_much_slower_than_onnx_runtimes_falls_back(tmp_path):
    shop = Workshop(tmp_path, layers())
    plan = shop.build(backend=Slow(), tuning="measure").plan
    assert outcomes(plan)[1:3] == ["slower", "slower"]
    assert "own version" in plan.partitions[1].fallback.message
    assert set(plan.partitions[1].timing) == {
        "small_ms",
        "small_stock_ms",
        "large_ms",
        "large_stock_ms",
    }
    assert plan.counts.unexpected_fallback == 0
    assert shop.error(X) < 1e-5


def test_past_the_budget_defaults_apply_and_the_whole_model_is_still_timed(tmp_path, monkeypatch):
    monkeypatch.setitem(partitions.BUDGET_SECONDS, "cpu", 0)
    shop = Workshop(tmp_path, layers())
    plan = shop.build(backend=Slow(), tuning="measure").plan
    assert set(outcomes(plan)) == {"slower"}
    assert "whole model" in plan.partitions[0].fallback.message
    assert [one.shapes["x"] for one in plan.speedup] == [(1, 16, 32), (2, 128, 32)]
    assert shop.error(X) < 1e-5


def test_without_tuning_every_supported_kernel_is_applied(tmp_path):
    plan = Workshop(tmp_path, layers()).build(backend=Slow(), tuning="off").plan
    assert set(outcomes(plan)) == {"applied"}
    assert not plan.speedup


class Bucketed(CpuBackend):
    """A configuration says how often the kernel runs; 0 times is quickest, and wrong."""

    def candidates(self, problem, precision):
        [default] = super().candidates(problem, precision)
        offers = [(1, 400), (400, 1), (0, 0)] if is_middle(problem) else [(1, 1)]
        return tuple(replace(default, configs=tuple((("runs", n),) for n in o)) for o in offers)

    def bucket_limits(self, problem, candidate):
        return (64, None)

    def build(self, problem, candidate):
        program = super().build(problem, candidate)
        [once] = program.buckets
        [idle] = super().build(replace(problem, rows=0), candidate).buckets
        buckets = (
            replace(once, launches=once.launches * runs or idle.launches, max_rows=limit)
            for [(_, runs)], limit in zip(candidate.configs, (64, None), strict=True)
        )
        return replace(program, buckets=tuple(buckets), rows=problem.rows)


def test_each_bucket_gets_its_fastest_right_configuration(tmp_path, monkeypatch):
    tuned = []

    def watched(workbench, decisions):
        result = partitions.tune_partitions(workbench, decisions)
        tuned.extend(result.values())
        return result

    monkeypatch.setattr(settle, "tune_partitions", watched)
    monkeypatch.setattr(partitions, "_STOCK_MARGIN", 1e9)
    shop = Workshop(tmp_path, layers())
    plan = shop.build(backend=Bucketed(), tuning="measure").plan
    assert tuned[1].candidates[0].configs == ((("runs", 1),), (("runs", 1),))
    assert "left out" in tuned[1].note
    assert plan.counts.unexpected_fallback == 0
    assert shop.error(X) < 1e-5
