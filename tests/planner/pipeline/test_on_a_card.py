"""Builds under ORT's real CUDA provider, on a stand-in card that runs none of ORT's kernels."""

import numpy as np
import pytest

from fuseline_kernels.targets import select
from fuseline_planner.contract.errors import UnsupportedModel
from fuseline_planner.contract.plan import Plan
from tests.kernels.cuda.fixtures import card  # noqa: F401
from tests.kernels.cuda.standin import CAPABILITIES
from tests.kernels.cuda.standin.driver import DRIVER
from tests.planner.building import Workshop, normal, outcomes, parse

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("card")]

PORTS = "(float[batch, 32] x) => (float[batch, 32] y)"
NORM = "LayerNormalization({}, scale, shift)"


def model(nodes, ports=PORTS, **how):
    """Its kernels are norms, which are the quickest to compile and to interpret."""
    return parse(f"{ports} {{ {nodes} }}", scale=normal(32), shift=normal(32, seed=1), **how)


def built(folder, source, **options):
    shop = Workshop(folder, source)
    return shop, shop.build(backend=select("cuda"), **options).plan


def test_a_model_that_is_wholly_ours_is_verified_against_the_cpu_and_serves(tmp_path):
    shop, plan = built(tmp_path, model(f"y = {NORM.format('x')}"))
    assert (outcomes(plan), plan.runtime.source_on_cpu) == (["applied"], True)
    assert plan.verification.scope == "model"
    assert plan.verification.noise_floor < 1e-5
    assert "taken on the CPU" in plan.verification.note
    assert "no kernel image" in plan.verification.note
    assert (plan.placement.host_nodes, plan.placement.copies) == ((), 0)
    assert Plan.model_validate_json((shop.output / "plan.json").read_text()) == plan
    assert shop.error({"x": normal(5, 32)}) < 1e-5


def test_a_model_that_needs_orts_kernels_is_refused_with_its_nodes_and_the_remedy(tmp_path):
    source = model(f"n = {NORM.format('x')}  [running] y = CumSum(n, axis)", axis=np.int64(1))
    with pytest.raises(UnsupportedModel) as refusal:
        built(tmp_path, source)
    for words in ("for CumSum 'running'. ", "sm_90", "no kernel image", "--device cpu"):
        assert words in str(refusal.value)


def test_a_fallback_that_leaves_nodes_to_ort_is_named_in_the_refusal(tmp_path):
    with pytest.raises(UnsupportedModel, match=r"residual_norm fell back \(policy\)"):
        built(tmp_path, model(f"y = {NORM.format('x')}"), disabled_engines=["residual_norm"])


def test_a_node_on_the_host_is_listed_with_its_copies(tmp_path):
    nodes = f"n = {NORM.format('x')}  [angle] a = Atan(n)  y = {NORM.format('a')}"
    shop, plan = built(tmp_path, model(nodes))
    assert (plan.placement.host_nodes, plan.placement.copies) == (("angle",), 2)
    assert not plan.placement.cuda_graphs
    assert plan.placement.reason
    assert shop.error({"x": normal(5, 32)}) < 1e-5


def test_arithmetic_on_shapes_is_not_listed(tmp_path):
    nodes = f"""
        n = {NORM.format("x")}
        sizes = Shape(x)  rows = Gather(sizes, first)  twice = Mul(rows, two)
        shape = Concat<axis = 0>(twice, rest)  y = Reshape(n, shape)
    """
    numbers = {"first": [0], "two": [2], "rest": [16]}
    ports = "(float[batch, 32] x) => (float[?, 16] y)"
    _, plan = built(tmp_path, model(nodes, ports, **numbers))
    assert (plan.placement.host_nodes, plan.placement.copies) == ((), 0)


def test_a_build_uses_the_card_that_was_asked_for_and_no_other(tmp_path):
    shop = Workshop(tmp_path, model(f"y = {NORM.format('x')}"))
    plan = shop.build(backend=select(f"cuda:{CAPABILITIES.index(100)}")).plan
    assert (plan.target, outcomes(plan)) == ("sm_100", ["applied"])
    assert {launch.device for launch in DRIVER.launches} == {CAPABILITIES.index(100)}
