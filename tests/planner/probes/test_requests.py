import numpy as np
import pytest

from fuseline_planner.contract.errors import InvalidSample
from fuseline_planner.loading.load import load_model
from fuseline_planner.pipeline.recognition import recognise
from fuseline_planner.probes.model_inputs import typed_sample
from fuseline_planner.probes.requests import RequestGenerator
from fuseline_planner.probes.sizes import Scale, Sizer
from fuseline_planner.runtime.sessions import Session, SessionSettings
from tests.planner.building import FIXTURES, normal, parse, save
from tests.planner.nets import Net


def draw(path, scale):
    graph, _ = recognise(load_model(path))
    source = Session(path, SessionSettings(threads=1).literal())
    return RequestGenerator(graph, Sizer(graph), source).near(scale).feeds


@pytest.mark.parametrize("exporter", ["dynamo", "script"])
def test_tokens_vary_and_masks_are_padded_on_either_side(exporter):
    feeds = draw(FIXTURES / f"minilm.{exporter}.onnx", Scale(3, 19))
    assert len(np.unique(feeds["input_ids"])) > 20
    assert feeds["attention_mask"][:, [0, -1]].tolist() == [[0, 1], [1, 0], [1, 1]]


@pytest.mark.parametrize("exporter", ["dynamo", "script"])
@pytest.mark.parametrize("past", [0, 6])
def test_a_cache_has_the_past_asked_for_and_the_mask_covers_it(exporter, past):
    feeds = draw(FIXTURES / f"smollm_cache.{exporter}.onnx", Scale(2, 5, past=past))
    assert {array.shape[2] for array in feeds.values() if array.ndim == 4} == {past}
    assert (feeds["input_ids"].shape, feeds["attention_mask"].shape) == ((2, 5), (2, 5 + past))


def test_a_cache_in_half_precision_has_the_past_asked_for(tmp_path):
    text = """(float16[b, 2, past, 8] cache, float16[b, 2, n, 8] x) => (float16[] y) {
        new = Neg(x)
        y = Concat<axis = 2>(cache, new)
    }"""
    assert draw(save(tmp_path, parse(text)), Scale(2, 5, past=3))["cache"].shape == (2, 2, 3, 8)


@pytest.mark.parametrize("softcap", [0.0, 30.0], ids=["expanded", "left fused"])
@pytest.mark.parametrize(("batch", "new", "total"), [(1, 5, 11), (2, 1, 7), (2, 5, 5)])
def test_lengths_of_group_query_attention_fit_its_cache(tmp_path, softcap, batch, new, total):
    net = Net()
    x = net.input("x", "batch", "seq", 32)
    cache = [net.input(name, "batch", 2, "past", 16) for name in ("key", "value")]
    lengths = [net.input("last", "batch", dtype=np.int32), net.input("total", dtype=np.int32)]
    attributes = {"num_heads": 2, "kv_num_heads": 2, "softcap": softcap, "domain": "com.microsoft"}
    outputs = net.GroupQueryAttention(x, x, x, *cache, *lengths, outputs=3, **attributes)
    feeds = draw(save(tmp_path, net.model(*outputs)), Scale(batch, new, past=6))
    assert (feeds["x"].shape[:2], feeds["key"].shape[2]) == ((batch, new), 6)
    assert (feeds["last"].tolist(), feeds["total"]) == ([total - 1] * batch, total)


def test_lengths_stay_within_the_position_table():
    length = draw(FIXTURES / "minilm.script.onnx", Scale(1, 100_001))["input_ids"].shape[1]
    assert 1 < length <= 512


def test_lengths_shrink_until_the_largest_node_fits_in_memory(tmp_path):
    text = """(float[b, n, 1] x) => (float[] y) {
        t = Transpose<perm = [0, 2, 1]>(x)
        square = Mul(x, t)
        y = ReduceSum(square)
    }"""
    assert 1000 < draw(save(tmp_path, parse(text)), Scale(1, 100_001))["x"].shape[1] < 6000


def test_an_image_with_unnamed_sizes_gets_its_channels_and_a_size_that_runs(tmp_path):
    text = """(float[n, c, h, w] x) => (float[] y) {
        patches = Conv<strides = [16, 16]>(x, filters)
        flat = Flatten(patches)
        y = Add(flat, positions)
    }"""
    model = parse(text, filters=normal(1, 3, 16, 16), positions=normal(196))
    assert draw(save(tmp_path, model), Scale(2, 37))["x"].shape == (2, 3, 224, 224)


@pytest.mark.parametrize(
    ("sample", "said"),
    [
        ({"ids": [1], "idz": [1]}, "has 'idz', but the model's inputs are ids"),
        ({}, "lacks the input 'ids'"),
        ({"ids": [1.5]}, "not a tensor of int32"),
        ({"ids": [2**40]}, "not a tensor of int32"),
        ({"ids": [[1], [1, 2]]}, "not a tensor of int32"),
        ({"ids": ["a"]}, "not a tensor of int32"),
    ],
)
def test_a_sample_that_does_not_suit_the_model_is_named(tmp_path, sample, said):
    model = load_model(save(tmp_path, parse("(int32[n] ids) => (int32[n] y) { y = Neg(ids) }")))
    assert typed_sample(model, {"ids": [1.0]}, 1)["ids"].dtype == np.int32
    with pytest.raises(InvalidSample, match=said):
        typed_sample(model, sample, 1)
