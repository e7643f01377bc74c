"""With `padding: skip`, the kernels that serve are the ones that were tried, tuned and cached."""

from dataclasses import replace

import pytest

from fuseline_kernels.cpu.backend import CpuBackend
from fuseline_kernels.extents import symbols
from fuseline_kernels.support import Execution
from fuseline_planner.independence.packing import REAL_TOKENS
from tests.planner.building import FIXTURES, MemoryCache, Workshop


def is_packed(problem):
    return symbols(REAL_TOKENS) <= symbols(*problem.outputs[0].shape)


def is_packed_attention(problem):
    return getattr(problem, "sequences", None) is not None


class WrongWhenPacked(CpuBackend):
    def build(self, problem, candidate):
        wrong = replace(problem, scale=2 * problem.scale) if is_packed_attention(problem) else None
        return super().build(wrong or problem, candidate)


class FailsWhenPacked(CpuBackend):
    def build(self, problem, candidate):
        if is_packed_attention(problem):
            raise Execution("it does not compile")
        return super().build(problem, candidate)


class Watched(CpuBackend):
    def __init__(self):
        super().__init__()
        self.built, self.cached = set(), set()

    def build(self, problem, candidate):
        self.built.add(problem)
        return super().build(problem, candidate)

    def export_code(self, work):
        self.cached.update(problem for problem, _ in work)
        return b""


@pytest.mark.parametrize("export", ["minilm.dynamo", "smollm.dynamo"])
@pytest.mark.parametrize(
    ("backend", "code"), [(WrongWhenPacked, "mismatch"), (FailsWhenPacked, "execution")]
)
def test_a_faulty_packed_kernel_costs_its_own_partitions_alone(tmp_path, export, backend, code):
    plan = (
        Workshop(tmp_path, FIXTURES / f"{export}.onnx")
        .build(backend=backend(), padding="skip")
        .plan
    )
    fallbacks = [(part.engine, part.fallback.code) for part in plan.partitions if part.fallback]
    assert fallbacks == [("attention", code)] * 2
    assert plan.verification.scope == "model"


@pytest.mark.slow
def test_no_padded_kernel_is_built_and_the_packed_ones_are_tuned_and_cached(tmp_path):
    shop, backend, cache = (
        Workshop(tmp_path, FIXTURES / "minilm.dynamo.onnx"),
        Watched(),
        MemoryCache(),
    )
    plan = shop.build(backend=backend, cache=cache, padding="skip", tuning="measure").plan
    assert all(map(is_packed, backend.built))
    assert backend.cached == backend.built
    assert all(part.timing for part in plan.partitions if part.state == "applied")
    assert shop.build(cache=cache, padding="skip", tuning="measure").plan_cached
