"""Builds under ORT's real CUDA provider, on a stand-in card that runs none of ORT's kernels."""

import numpy as np
import onnx
import pytest

from fuseline_kernels.targets import select
from fuseline_planner.contract.errors import UnsupportedModel
from fuseline_planner.contract.plan import Plan
from fuseline_planner.runtime import cuda_provider
from fuseline_planner.runtime.cuda_provider import ort_kernel_problem
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import SessionSettings
from fuseline_planner.verification.placement import open_planned
from tests.kernels.cuda.fixtures import card  # noqa: F401
from tests.kernels.cuda.standin import CAPABILITIES
from tests.kernels.cuda.standin.driver import DRIVER
from tests.planner.building import Workshop, normal, outcomes, parse, save

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("card")]

PORTS = "(float[batch, 32] x) => (float[batch, 32] y)"
NORM = "LayerNormalization({}, scale, shift)"
AROUND_HARDMAX = f"n = {NORM.format('x')}  [largest] a = Hardmax(n)  y = {NORM.format('a')}"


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
    assert (plan.placement.cuda_graphs, plan.placement.reason) == (True, None)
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
    shop, plan = built(tmp_path, model(AROUND_HARDMAX))
    assert (plan.placement.host_nodes, plan.placement.copies) == (("largest",), 2)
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


def test_a_request_that_breaks_a_guard_is_served_by_the_source_on_the_cpu(tmp_path):
    ports = "(float[batch, 32] x, float[batch, 32] z) => (float[batch, 32] y)"
    shop, _ = built(tmp_path, model(f"s = Add(x, z)  y = {NORM.format('s')}", ports))
    feeds = {"x": normal(3, 32), "z": normal(1, 32)}
    result = shop.runner().run(feeds)
    assert result.fallback == "guard"
    np.testing.assert_array_equal(result.outputs["y"], shop.expected(feeds)["y"])


def test_once_the_probe_has_failed_no_kernel_of_orts_is_tried_or_timed(tmp_path, card):  # noqa: F811
    assert ort_kernel_problem(0)
    card.activity()
    _, plan = built(tmp_path, model(f"y = {NORM.format('x')}"), tuning="measure")
    assert (outcomes(plan), plan.speedup) == (["applied"], ())
    assert card.activity().refusals == []


def test_both_branches_of_an_if_are_ours_and_a_host_node_within_one_is_listed(tmp_path):
    nodes = f"""y = If(flag) <
        then_branch = a () => (float[batch, 32] t) {{ t = {NORM.format("x")} }},
        else_branch = b () => (float[batch, 32] e) {{
            n = {NORM.format("x")}  [largest] e = Hardmax(n) }}>
    """
    ports = "(float[batch, 32] x, bool flag) => (float[batch, 32] y)"
    shop, plan = built(tmp_path, model(nodes, ports))
    assert (plan.counts.applied, plan.verification.scope) == (2, "model")
    assert len(plan.placement.host_nodes) == 1
    assert plan.placement.host_nodes[0].endswith("largest")
    for flag in (True, False):
        assert shop.error({"x": normal(5, 32), "flag": np.array(flag)}) < 1e-5


def test_a_node_of_ours_that_ort_would_stage_is_never_opened_for_serving(tmp_path):
    ports = "(float[batch, 2] x) => (float[batch, 2] y)"
    source = parse(f"{ports} {{ y = {NORM.format('x')} }}", scale=normal(2), shift=normal(2))
    shop, plan = built(tmp_path, source)
    # ORT keeps a node on the host if all that it reads is small or follows from a shape.
    lowered = onnx.load(shop.output / "model.onnx")
    feeding = parse(
        """(float[batch, 2] z) => (float[1, 2] x) {
        sizes = Shape(z)  row = Unsqueeze(sizes, zero)  x = Cast<to = 1>(row) }""",
        zero=[0],
    ).graph
    graph = lowered.graph
    nodes, weights = [*feeding.node, *graph.node], [*feeding.initializer, *graph.initializer]
    graph.CopyFrom(onnx.helper.make_graph(nodes, "g", feeding.input, graph.output, weights))
    settings = SessionSettings.of(plan, threads=1, device=0)
    with pytest.raises(SessionFailure, match="gave our CUDA nodes to the CPU"):
        open_planned(save(tmp_path, lowered), settings)


def test_a_partition_with_orts_nodes_at_its_edges_is_checked_staged_and_not_timed(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(cuda_provider, "nodes_on_ort_kernels", lambda session: ["Transpose"])
    index = CAPABILITIES.index(100)
    shop = Workshop(tmp_path, model(f"y = {NORM.format('x')}"))
    plan = shop.build(backend=select(f"cuda:{index}"), tuning="measure").plan
    assert outcomes(plan) == ["applied"]
    assert plan.partitions[0].timing == {}
    assert not plan.partitions[0].note
    assert {launch.device for launch in DRIVER.launches} == {index}
