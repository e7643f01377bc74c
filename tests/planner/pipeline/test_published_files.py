"""Tiny versions of the files that people publish, as zoo/publish.py makes them with their tools."""

from collections import Counter

import onnx
import pytest

from fuseline_kernels.targets import select
from fuseline_planner.contract.errors import InvalidOptions
from tests.planner.building import FIXTURES, Workshop
from tests.planner.pipeline.test_zoo import transformer
from tests.suites import sampled

ENCODER = transformer(2, 5, 6)
APPLIED = {
    "minilm.optimum": ENCODER,
    "minilm.O2": ENCODER,
    "minilm.fp16": ENCODER,
    "minilm.bf16": ENCODER,
    "smollm.optimum": transformer(2, 5, 5, gated_ffn=2),
    # Two layers in each branch. Without a cache, the encoder's keys and values are one product.
    "whisper_decoder.optimum": transformer(8, 14, 22) | {"qkv_projection": 5},
}


def workshop(folder, name):
    return Workshop(folder, FIXTURES / "published" / f"{name}.onnx")


def check_all_applied(plan, name, **more):
    applied = Counter(part.engine for part in plan.partitions if part.state == "applied")
    del applied["elementwise"]
    assert applied == Counter(APPLIED[name] | more)
    assert (plan.counts.fallback, plan.near_misses) == (0, ())
    assert plan.work_share > 0.9


@pytest.mark.parametrize(
    "name", sampled(APPLIED, fast=["minilm.optimum", "minilm.O2", "smollm.optimum"])
)
def test_every_attention_projection_and_norm_is_applied_and_verified(tmp_path, name):
    plan = workshop(tmp_path, name).build().plan
    check_all_applied(plan, name)
    assert plan.verification.scope == "model"
    assert plan.verification.relative_error < plan.verification.tolerance
    if name.startswith("minilm"):
        assert plan.batching.enabled
        assert plan.padding.extensible


@pytest.mark.slow
@pytest.mark.parametrize("name", APPLIED)
def test_each_is_planned_for_an_h100(tmp_path, name):
    shop = workshop(tmp_path, name)
    # The O2 file sums its mask, and only CUDA has a kernel of ours for sums.
    sums = int(name == "minilm.O2")
    check_all_applied(shop.build(backend=select("sm_90")).plan, name, pooling=sums)
    assert list((shop.output / "kernels").glob("*.cubin"))


@pytest.mark.parametrize(
    "name", sampled(["minilm.optimum", "minilm.fp16", "minilm.bf16"], fast=["minilm.optimum"])
)
def test_padding_can_be_skipped_at_each_precision(tmp_path, name):
    plan = workshop(tmp_path, name).build(padding="skip").plan
    check_all_applied(plan, name)
    assert (plan.padding.skipped, plan.verification.scope) == (True, "model")


def test_a_refusal_names_the_node_of_the_upload(tmp_path):
    with pytest.raises(InvalidOptions, match="the attention at Attention 'Attention_0'"):
        workshop(tmp_path, "minilm.O2").build(padding="skip")


def test_the_plan_names_the_nodes_of_the_upload(tmp_path):
    shop = workshop(tmp_path, "minilm.O2")
    plan, nodes = shop.build().plan, onnx.load(shop.source).graph.node
    assert plan.counts.source_operations == len(nodes)
    applied = [part for part in plan.partitions if part.state == "applied"]
    assert {name for part in applied for name in part.nodes} <= {node.name for node in nodes}
    assert {part.operators for part in applied if part.engine == "attention"} == {("Attention",)}


def test_a_declined_attention_gets_its_fused_node_back_with_its_projections(tmp_path):
    shop = workshop(tmp_path, "minilm.O2")
    plan = shop.build(disabled_engines=["attention"]).plan
    declined = Counter(part.engine for part in plan.partitions if part.fallback)
    assert declined == {"attention": 2, "qkv_projection": 2}
    served = Counter(node.op_type for node in onnx.load(shop.output / "model.onnx").graph.node)
    assert (served["Attention"], served["Softmax"], served["CpuProgram"]) == (2, 0, 11)
    assert plan.verification.scope == "model"
