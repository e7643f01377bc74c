from dataclasses import replace

import pytest

from fuseline_kernels.cpu.backend import CpuBackend
from fuseline_planner.contract.errors import InvalidOptions
from tests.planner.building import MemoryCache, Workshop, layers, outcomes
from tests.planner.faulty import is_middle


class Coarse(CpuBackend):
    """The CPU kernels as a staged device on which fp16 is off by a known amount."""

    kind, mode = "cuda", "staged"

    def __init__(self, error):
        super().__init__()
        self.error = error

    def candidates(self, problem, precision):
        return tuple(replace(c, precision=precision) for c in super().candidates(problem, "auto"))

    def pack(self, problem, candidate, weights):
        error = self.error(problem) if candidate.precision == "fp16" else 0
        return tuple(array * (1 + error) for array in super().pack(problem, candidate, weights))


def returned(plan):
    return ["own precision, because in fp16" in (part.note or "") for part in plan.partitions]


def test_a_partition_past_the_tolerance_returns_to_the_models_precision(tmp_path):
    shop, cache = Workshop(tmp_path, layers()), MemoryCache()
    plan = shop.build(
        backend=Coarse(lambda p: 0.05 * is_middle(p)), precision="fp16", cache=cache
    ).plan
    assert set(outcomes(plan)) == {"applied"}
    assert returned(plan) == [False, True, True, False, False]
    assert (plan.verification.scope, plan.verification.tolerance) == ("model", 1e-2)
    again = shop.build(backend=Coarse(lambda p: 0), precision="fp16", cache=cache)
    assert again.plan_cached
    assert not any(returned(again.plan))


def test_errors_that_add_up_past_the_tolerance_return_the_worst_partitions(tmp_path):
    backend = Coarse(lambda problem: 1.5e-3)
    plan = (
        Workshop(tmp_path, layers()).build(backend=backend, precision="fp16", tolerance=2e-3).plan
    )
    assert set(outcomes(plan)) == {"applied"}
    assert any(returned(plan))
    assert plan.verification.relative_error <= 2e-3


def test_staged_kernels_are_never_timed(tmp_path):
    plan = Workshop(tmp_path, layers()).build(backend=Coarse(lambda p: 0), tuning="measure").plan
    assert not plan.speedup
    assert not any(part.timing for part in plan.partitions)


def test_half_precision_is_refused_on_the_cpu(tmp_path):
    with pytest.raises(InvalidOptions, match="needs a CUDA device"):
        Workshop(tmp_path, layers()).build(precision="fp16")
