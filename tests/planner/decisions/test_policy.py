from dataclasses import replace

import pytest

from fuseline_kernels.cpu.backend import CpuBackend
from fuseline_kernels.extents import symbol
from fuseline_kernels.support import Execution, InvalidConfig, Unavailable, Vectorization
from fuseline_planner.contract.options import Options
from fuseline_planner.decisions.policy import Policy
from fuseline_planner.loading.load import load_model
from fuseline_planner.pipeline.recognition import recognise
from tests.planner.building import Workshop, layers, normal, outcomes, save
from tests.planner.faulty import Refusing


class Costly(CpuBackend):
    """Its default takes 1,000 bytes a token, and its lean kernel is not deterministic."""

    def candidates(self, problem, precision):
        [default] = super().candidates(problem, precision)
        return default, replace(default, deterministic=False)

    def workspace_bytes(self, problem, candidate):
        return symbol("seq") * (1000 if candidate.deterministic else 1)


@pytest.fixture
def linear(tmp_path):
    return recognise(load_model(save(tmp_path, layers())))[1].partitions[0]


def decide(part, **options):
    return Policy(Costly(), Options(**options), {"batch": 1, "seq": 10}).decide(part)


def test_a_disabled_engines_partitions_fall_back_and_the_answer_stays(tmp_path):
    shop = Workshop(tmp_path, layers())
    plan = shop.build(disabled_engines=["linear_epilogue"]).plan
    assert outcomes(plan) == ["policy", "policy", "policy", "applied", "policy"]
    assert plan.counts.unexpected_fallback == 0
    assert shop.error({"x": normal(2, 5, 32)}) < 1e-5


@pytest.mark.parametrize(
    ("kind", "stage"),
    [
        (Unavailable, "candidates"),
        (InvalidConfig, "candidates"),
        (Vectorization, "candidates"),
        (Unavailable, "build"),
        (Execution, "build"),
    ],
)
def test_a_refusal_keeps_its_code_and_its_sentence(tmp_path, kind, stage):
    plan = Workshop(tmp_path, layers()).build(backend=Refusing(kind("not today"), stage)).plan
    assert outcomes(plan) == ["applied", kind.code, kind.code, "applied", "applied"]
    assert plan.partitions[1].fallback.message == "not today"
    assert plan.counts.unexpected_fallback == (2 if kind is Execution else 0)


def test_inheriting_depends_on_the_kind_of_back_end(linear):
    assert decide(replace(linear, inherited_on={"cpu"})).state == "inherited"
    assert decide(replace(linear, inherited_on={"cuda"})).state == "applied"


def test_a_partition_without_calls_says_why(linear):
    fallback = decide(replace(linear, calls=(), unsupported="cubic resizing")).fallback
    assert (fallback.code, fallback.message) == ("unavailable", "cubic resizing")


def test_a_portable_partition_keeps_its_note(linear):
    decision = decide(replace(linear, engine="portable", calls=(), note="it is quantised"))
    assert (decision.state, decision.note) == ("analyzed", "it is quantised")


def test_recomputing_needs_leave(linear):
    twice = replace(linear, recomputed=linear.nodes[0].outputs)
    assert decide(twice).state == "applied"
    assert "'a' is needed outside" in decide(twice, allow_recompute=False).fallback.message


def test_workspace_and_determinism_narrow_the_candidates(linear):
    assert decide(linear, max_workspace_bytes=10_000).candidates[0].deterministic
    assert "needs 10000 bytes" in decide(linear, max_workspace_bytes=9_999).fallback.message
    lean = decide(linear, max_workspace_bytes=9_999, require_deterministic=False)
    assert not lean.candidates[0].deterministic
