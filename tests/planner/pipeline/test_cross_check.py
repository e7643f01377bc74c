"""The check of a card's reference, on a stand-in card whose faults the start-up probe misses."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from fuseline_planner.contract.errors import InvalidSample, UnsupportedModel
from fuseline_planner.runtime import cuda_provider
from tests.kernels.cuda.fixtures import card  # noqa: F401
from tests.kernels.cuda.standin.runtime import RUNTIME
from tests.planner.building import normal, outcomes, parse
from tests.planner.pipeline.test_on_a_card import NORM, PORTS, built, model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("card", "passes_the_probe")]


@pytest.fixture
def passes_the_probe(monkeypatch):
    copies = dict.fromkeys(cuda_provider.TRIALS, "y = Identity(x)")
    monkeypatch.setattr(cuda_provider, "TRIALS", copies)
    cuda_provider.ort_kernel_problem.cache_clear()
    yield
    cuda_provider.ort_kernel_problem.cache_clear()


@pytest.fixture
def garbage(monkeypatch):
    """ORT's kernels report success, and leave their outputs as they were."""
    monkeypatch.setattr(RUNTIME, "ortKernel", lambda name: None)


def test_a_reference_that_agrees_with_the_cpus_is_kept(tmp_path):
    _, plan = built(tmp_path, parse(f"{PORTS} {{ a = Atan(x)  y = Identity(a) }}"))
    assert not plan.runtime.source_on_cpu
    assert (plan.verification.scope, plan.verification.note) == ("model", None)


@pytest.mark.usefixtures("garbage")
def test_where_noise_hides_a_difference_the_card_is_neither_condemned_nor_believed(tmp_path):
    nodes = "drawn = Multinomial<sample_size = 32>(x)  y = CumSum(drawn, axis)"
    ports = "(float[batch, 32] x) => (int32[batch, 32] y)"
    _, plan = built(tmp_path, parse(f"{ports} {{ {nodes} }}", axis=np.int64(0)))
    assert (plan.runtime.source_on_cpu, plan.verification.scope) == (False, "none")
    assert "draws random numbers" in plan.verification.note
    assert "taken on the CPU" in plan.verification.note


@pytest.mark.usefixtures("garbage")
def test_a_garbage_reference_gives_way_to_the_cpus(tmp_path):
    shop, plan = built(tmp_path, model(f"y = {NORM.format('x')}"))
    assert (outcomes(plan), plan.runtime.source_on_cpu) == (["applied"], True)
    assert plan.verification.scope == "model"
    assert plan.verification.noise_floor < 1e-5
    assert "on the CPU, because the source gives other answers" in plan.verification.note
    assert shop.error({"x": normal(5, 32)}) < 1e-5


@pytest.mark.usefixtures("garbage")
def test_a_model_that_needs_a_wrong_kernel_of_orts_is_refused(tmp_path):
    source = model(f"n = {NORM.format('x')}  y = CumSum(n, axis)", axis=np.int64(1))
    with pytest.raises(UnsupportedModel, match="own kernels give wrong answers on this card"):
        built(tmp_path, source)


@pytest.mark.parametrize("samples", [[], [{"x": normal(2, 32)}]], ids=["made up", "a sample"])
def test_a_source_that_fails_on_the_card_alone_is_run_on_the_cpu(tmp_path, samples):
    _, plan = built(tmp_path, model(f"y = {NORM.format('x')}"), samples=samples)
    assert (outcomes(plan), plan.verification.scope) == (["applied"], "model")
    assert "on the CPU, because the source fails on the card" in plan.verification.note


def test_a_sample_that_fails_everywhere_is_blamed_and_not_the_card(tmp_path):
    source = parse("(float[n] x) => (float[2, 3] y) { y = Reshape(x, shape) }", shape=[2, 3])
    with pytest.raises(InvalidSample, match="sample 1"):
        built(tmp_path, source, samples=[{"x": normal(5)}])


@pytest.mark.usefixtures("garbage")
def test_a_bf16_source_is_checked_against_a_widened_copy(tmp_path):
    ports = "(bfloat16[batch, 32] x) => (bfloat16[batch, 32] y)"
    weights = {name: normal(32).astype(bfloat16) for name in ("scale", "shift")}
    source = parse(f"{ports} {{ s = Add(x, x)  y = {NORM.format('s')} }}", **weights)
    with pytest.raises(UnsupportedModel, match="where the source ran on the CPU"):
        built(tmp_path, source, disabled_engines=["residual_norm"])


@pytest.mark.usefixtures("garbage")
def test_garbage_that_the_cpu_cannot_check_is_never_called_verified(tmp_path):
    nodes = "h = Cast<to = 16>(x)  s = Add(h, h)  y = Cast<to = 1>(s)"  # the CPU has no such Add
    with pytest.raises(UnsupportedModel, match="unrelated values for 'y'"):
        built(tmp_path, parse(f"{PORTS} {{ {nodes} }}"))
