"""On a card, models lower to our own nodes. The stand-in card runs none of ORT's kernels."""

from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from fuseline_kernels import operator
from fuseline_kernels.cuda.backend import CudaBackend
from fuseline_kernels.cuda.device import Card
from fuseline_kernels.cuda.limits import architecture
from fuseline_kernels.program import Bucket, Program
from fuseline_planner.contract.options import Options
from fuseline_planner.decisions.decision import choices
from fuseline_planner.decisions.policy import Policy
from fuseline_planner.loading.load import load_model
from fuseline_planner.lowering.lower import lower
from fuseline_planner.pipeline.recognition import recognise
from fuseline_planner.runtime.cuda_provider import staged_nodes
from tests.kernels.cuda.fixtures import card  # noqa: F401
from tests.planner.nets import LOWEST, Net
from tests.planner.unverified import Unverified

FIXTURES = Path(__file__).parents[2] / "fixtures"
EXPORTED = ("minilm", "vit", "gpt2", "smollm", "smollm_cache", "resnet50", "preprocessed_resnet18")
WHOLE = [
    *(f"{name}.{exporter}" for name in EXPORTED for exporter in ("dynamo", "script")),
    *(f"published/minilm.{form}" for form in ("optimum", "O2", "fp16", "bf16")),
    "published/smollm.optimum",
    *(
        f"{name}.dynamo"
        for name in ("t5", "gpt_neox", "mixtral", "whisper_encoder", "torch_encoder")
    ),
]
PRECISIONS = ("auto", "fp32", "fp16", "bf16")


class Uncompiled(CudaBackend):
    """Gives programs without launches, which is enough to see what a model lowers to."""

    def build(self, problem, candidate):
        template = self.template(problem, candidate)
        tensors = {name: getattr(template, name) for name in ("inputs", "outputs", "weights")}
        return Program(backend="cuda", buckets=(Bucket(()),), **tensors)

    def prepare(self, work):
        pass


@cache
def recognised(name):
    return recognise(load_model(FIXTURES / f"{name}.onnx"), "cuda")


def lowered_nodes(name, precision):
    """Our kernels by their names, and ORT's by their operators, in order."""
    graph, found = recognised(name)
    backend = Uncompiled(Card("sm_90", architecture(90)), "offline")
    policy = Policy(backend, Options(precision=precision), {})
    decisions = {part: policy.decide(part) for part in found.partitions}
    return [
        node.name.rpartition("/")[2] if node.domain == operator.DOMAIN else node.op_type
        for node in lower(graph, backend, choices(decisions)).graph
    ]


@pytest.mark.parametrize("name", WHOLE)
def test_a_whole_model_lowers_to_our_nodes_alone_at_every_precision(name):
    for precision in PRECISIONS:
        assert [n for n in lowered_nodes(name, precision) if not n.startswith("cuda_")] == []


@pytest.mark.parametrize("name", [name for name in WHOLE if "minilm" in name or "vit" in name])
def test_an_encoder_layer_is_seven_nodes_at_every_precision(name):
    for precision in PRECISIONS:
        nodes = lowered_nodes(name, precision)
        first, second = (at for at, node in enumerate(nodes) if node == "cuda_attention")
        assert Counter(nodes[first:second]) == {
            "cuda_attention": 1,
            "cuda_linear": 4,
            "cuda_norm": 2,
        }


def test_minilm_needs_one_node_for_its_embeddings_and_one_for_its_mask():
    assert len(lowered_nodes("minilm.dynamo", "fp16")) == 2 + 2 * 7


@pytest.fixture
def net(card):  # noqa: F811
    return Net()


def on_card(net, *outputs, feeds=None, tolerance=1e-6, **options):
    plan = Unverified(net.model(*outputs), target="cuda", **options)
    return plan.agrees(feeds, tolerance)


def ids(net, name="ids"):
    return net.input(name, "batch", "seq", dtype=np.int64)


def test_embeddings_are_looked_up_and_summed_in_one_launch(net, card):  # noqa: F811
    tokens = ids(net)
    positions = net.Range(0, net.Squeeze(tokens.extent(1), [0]), 1)
    total = net.Gather(net.weight(60, 24), tokens - 30) + net.Gather(net.weight(16, 24), positions)
    assert on_card(net, total * 2.0).left == set()
    assert card.activity().launches == ["elementwise"]


def test_a_norm_computes_the_embeddings_in_front_of_it_and_saves_their_sum(net, card):  # noqa: F811
    total = net.Gather(net.weight(60, 24), ids(net)) * 3.0 + net.weight(24)
    plan = on_card(net, net.LayerNormalization(total, net.weight(24)), total)
    assert (plan.left, card.activity().launches) == (set(), ["norm"])


def test_an_index_outside_its_table_gives_zeros_and_reads_nothing(net):
    plan = on_card(net, net.Gather(net.weight(60, 8), ids(net)))
    (rows,) = plan.planned.run({"ids": np.array([[59, 60, -60, -61, 2**62, -(2**63)]])}).values()
    assert rows[0].any(-1).tolist() == [True, False, True, False, False, False]


def test_lookups_go_along_any_axis_of_any_view(net):
    x, picks = net.input("x", "batch", 60, 5), net.input("picks", "seq", dtype=np.int32)
    each = net.input("each", "batch", 3, 5, dtype=np.int64)
    turned = net.Gather(x.transpose(0, 2, 1), picks, axis=2)
    assert on_card(net, turned, net.GatherElements(x, each, axis=1)).left == set()


@pytest.mark.parametrize("past", [0, 5])
def test_a_concat_reads_its_parts_through_their_views(net, past):
    old, new = net.input("old", "batch", 2, "past", 8), net.input("new", "batch", "seq", 16)
    heads = new.reshape(0, 0, 2, 8).transpose(0, 2, 1, 3)
    plan = on_card(net, net.Concat(old, heads, old.cut(3, -1, -9, -1), axis=2), tolerance=0)
    assert plan.agrees(tolerance=0, past=past).left == set()


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_tokens_are_numbered_by_a_running_sum_of_ours(net, dtype):
    real = net.Less(ids(net), 50).cast(dtype)
    plan = on_card(net, net.CumSum(real, 1) * real, tolerance=0)
    assert plan.agrees(tolerance=0, seq=1100).left == set()


def test_an_empty_past_has_a_mean_of_zero_and_keeps_its_shape_at_an_old_opset(card):  # noqa: F811
    net = Net(opset=13)
    past = net.input("past", "batch", "past", 8)
    plan = on_card(net, past.mean(1), past.unsqueeze(1))
    assert plan.agrees(past=0).left == set()


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_positions_keep_their_bits_in_an_outer_product_with_frequencies(net, precision):
    positions = (ids(net) * 1001).cast(np.float32).unsqueeze(-1)
    plan = on_card(net, positions @ net.weight(1, 4), tolerance=0, precision=precision)
    assert (plan.left, plan.engines) == (set(), {"elementwise": 1})


def test_integers_keep_all_their_bits(net):
    x = ids(net)
    large = x * (2**55 + 1) + 7
    chosen = net.Where(net.Less(x, 30), -large, net.Max(large, 3))
    plan = on_card(net, chosen, large.cast(np.int32), net.Equal(x, 7).cast(np.float16))
    feeds = plan.feeds()
    np.testing.assert_equal(plan.planned.run(feeds), plan.source.run(feeds))
    assert plan.left == set()


def test_a_sentence_embedding_is_pooled_and_normalised_by_our_kernels(net):
    x, mask = net.input("x", "batch", "seq", 24), ids(net, "mask")
    weights = net.Expand(mask.unsqueeze(-1), net.Shape(x)).cast(np.float32)
    mean = (x * weights).sum(1, keepdims=0) / net.Clip(weights.sum(1, keepdims=0), 1e-9)
    plan = on_card(net, mean / net.Clip(net.ReduceL2(mean, [1]), 1e-12), net.ReduceMax(x, [1]))
    assert (plan.left, plan.engines["pooling"]) == (set(), 4)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("MaxPool", {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 0, 1]}),
        ("MaxPool", {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}),
        (
            "AveragePool",
            {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1},
        ),
        ("AveragePool", {"kernel_shape": [3, 3], "pads": [1] * 4, "count_include_pad": 1}),
        ("GlobalMaxPool", {}),
    ],
)
def test_pooling_over_pixels_has_the_windows_of_ort(net, op_type, attributes):
    x = net.input("x", "batch", 5, "height", "width")
    assert on_card(net, getattr(net, op_type)(x, **attributes)).left == set()


def test_a_slice_that_no_strides_describe_is_taken_from_a_copy(net):
    windows = net.input("x", "batch", 2, 3, 4).transpose(0, 2, 1, 3).reshape(0, 6, 4)
    assert on_card(net, net.Concat(windows.cut(1, 1), windows.cut(1, 0, 1), axis=1)).left == set()


def test_a_signal_is_convolved_as_an_image_of_one_row(net):
    x = net.input("x", "batch", 8, "seq")
    first = net.Relu(net.Conv(x, net.weight(8, 8, 3), net.weight(8), pads=[2, 0]) + x)
    second = net.Conv(first, net.weight(5, 8, 2), strides=[2], dilations=[3])
    plan = on_card(net, second.transpose(0, 2, 1), first, precision="fp32")
    assert (plan.left, plan.engines) == (set(), {"convolution": 2})


def test_a_mask_that_attention_needs_no_more_is_still_made_for_its_other_reader(net):
    x, mask = net.input("x", "batch", "seq", 16), ids(net, "mask")
    bias = net.Where(mask.unsqueeze(1).cast(bool), 0.0, LOWEST)
    attended = net.Softmax(x @ x.transpose(0, 2, 1) + bias) @ x
    plan = on_card(net, attended, net.Exp(bias), precision="fp32")
    assert (plan.left, plan.engines["attention"]) == (set(), 1)


def test_arithmetic_on_sizes_is_left_on_the_host_and_its_reader_on_the_card(net, card):  # noqa: F811
    x = net.input("x", "seq", 8)
    scale = net.Softplus(x.extent(0).cast(np.float32))
    plan = on_card(net, x * scale)
    assert "Softplus" in plan.left
    assert card.activity().launches == ["elementwise"]
    assert staged_nodes(plan.planned) == []


@pytest.mark.slow
@pytest.mark.usefixtures("card")
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("minilm.dynamo", "fp16"),
        ("published/smollm.optimum", "auto"),
        *(
            pytest.param(name, "bf16", marks=pytest.mark.exhaustive)
            for name in WHOLE
            if "bf" not in name
        ),
    ],
)
def test_a_whole_model_gives_its_sources_answer(name, precision):
    plan = Unverified(FIXTURES / f"{name}.onnx", target="cuda", precision=precision)
    types = {name: ids % 2 for name, ids in plan.feeds().items() if name == "token_type_ids"}
    plan.agrees(types, 3e-2 if precision == "bf16" else 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("minilm.dynamo", "fp16"),
        pytest.param("smollm.dynamo", "auto", marks=pytest.mark.exhaustive),
        pytest.param("gpt2.script", "fp16", marks=pytest.mark.exhaustive),
    ],
)
def test_skipping_padding_copies_nothing_back_but_the_outputs(card, name, precision):  # noqa: F811
    plan = Unverified(FIXTURES / f"{name}.onnx", target="cuda", precision=precision, padding="skip")
    card.activity()
    plan.agrees(tolerance=1e-2)
    assert len(card.activity().to_host) == len(plan.lowered.graph.outputs)
    assert plan.left == {"Reshape"}
    assert plan.agrees(tolerance=1e-2, batch=1, seq=3)  # whose one row is all padding
