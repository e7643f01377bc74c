import random

import numpy as np
import onnx
import pytest

from fuseline_planner.caching.graph_hash import graph_hash
from fuseline_planner.contract.options import Options
from fuseline_planner.loading.load import load_model
from tests.planner.building import FIXTURES, LAYERS, layers, parse, save
from tests.planner.contract.test_options import LaterOptions

BRANCHES = """(float[n] x, float[m] z, bool c) => (float[n] y) {
    y = If(c)<
        then_branch = t () => (float[n] r) { r = LeakyRelu<alpha = 0.1>(x) },
        else_branch = e () => (float[n] s) { s = Abs(z) }>
}"""


@pytest.fixture
def hash_of(tmp_path):
    return lambda model, **options: graph_hash(
        load_model(save(tmp_path, model)), Options(**options)
    )


@pytest.mark.parametrize("name", ["minilm.script", "smollm_cache.dynamo"])
def test_names_order_metadata_and_float_weights_do_not_count(hash_of, name):
    model = onnx.load(FIXTURES / f"{name}.onnx")
    original, graph = hash_of(model), model.graph
    nodes = list(graph.node)
    random.Random(0).shuffle(nodes)
    for number, node in enumerate(nodes):
        node.name, node.doc_string = f"n{number}", "text"
        for names in (node.input, node.output):
            names[:] = [value and f"v_{value}" for value in names]
    del graph.node[:]
    graph.node.extend(nodes)
    for entry in (*graph.input, *graph.output, *graph.initializer):
        entry.name = f"v_{entry.name}"
    for tensor in graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        if array.dtype == np.float32 and array.size > 1:
            tensor.CopyFrom(onnx.numpy_helper.from_array(array + 1, tensor.name))
    graph.initializer.reverse()
    model.producer_name = "another"
    assert hash_of(model) == original


def test_symbols_count_by_where_they_stand_and_not_by_name(hash_of):
    original = hash_of(layers())
    assert hash_of(layers(LAYERS.replace("batch", "rows").replace("seq", "batch"))) == original
    assert hash_of(layers(LAYERS.replace("seq", "batch"))) != original


def test_a_later_option_changes_only_the_hashes_of_those_who_use_it(tmp_path):
    model = load_model(save(tmp_path, parse(BRANCHES)))
    released = "ae8ca92b5c7c82cff754cb047d5584b4a2140e107ba02b4b6c7cffee2e2c6aab"
    assert graph_hash(model, Options()) == released
    assert graph_hash(model, LaterOptions()) == released
    assert graph_hash(model, LaterOptions(novelty="off")) == released
    assert graph_hash(model, LaterOptions(novelty="on")) != released


def test_where_the_weights_are_stored_does_not_count(hash_of, tmp_path):
    apart = save(tmp_path / "apart", layers(), save_as_external_data=True, size_threshold=0)
    assert graph_hash(load_model(apart), Options()) == hash_of(layers())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("1e-5", "1e-6"),
        ("c = Relu", "c = Tanh"),
        ("MatMul(f, w2)", "MatMul(f, w1)"),
        ("MatMul(f, w2)", "MatMul(c, w2)"),
        ("batch, seq", "batch, 16"),
    ],
)
def test_a_change_of_meaning_changes_the_hash(hash_of, old, new):
    assert hash_of(layers(LAYERS.replace(old, new))) != hash_of(layers())


@pytest.mark.parametrize(
    "policy", [{"tuning": "off"}, {"tolerance": 1e-3}, {"disabled_engines": ["attention"]}]
)
def test_a_change_of_policy_changes_the_hash(hash_of, policy):
    assert hash_of(layers(), **policy) != hash_of(layers())


@pytest.mark.parametrize(
    ("node", "constant"),
    [
        ("Add(x, k)", np.float32(1e-5)),
        ("Gather(x, k)", np.int64([1, 0])),
        ('Resize(x, "", k)', np.float32([1, 2])),
    ],
)
def test_scalars_integers_and_scales_count_by_value(hash_of, node, constant):
    text = f"(float[n, 4] x) => (float[] y) {{ y = {node} }}"
    assert hash_of(parse(text, k=constant)) != hash_of(parse(text, k=constant * 2))


def test_subgraphs_count_by_meaning_too(hash_of):
    original = hash_of(parse(BRANCHES))
    assert hash_of(parse(BRANCHES.replace(" r", " renamed"))) == original
    assert hash_of(parse(BRANCHES.replace("0.1", "0.2"))) != original
    assert hash_of(parse(BRANCHES.replace("Abs(z)", "Abs(x)"))) != original


def changed(name, is_wanted):
    """The published file, and a copy in which the constants that `is_wanted` names differ."""
    original, copy = (onnx.load(FIXTURES / "published" / f"{name}.onnx") for _ in range(2))
    tensors = [tensor for tensor in copy.graph.initializer if is_wanted(tensor.name)]
    assert tensors
    for tensor in tensors:
        array = onnx.numpy_helper.to_array(tensor)
        other = array * np.float32(1.5) if array.dtype.kind == "f" else array ^ array.dtype.type(1)
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(other), tensor.name))
    return original, copy


@pytest.mark.parametrize("name", ["minilm.int8", "minilm.O2_int8", "minilm.q4", "smollm.genai"])
def test_quantised_weights_do_not_count(hash_of, name):
    parts = ("_quantized", "_scale", "_zero_point", "_Q4", "_scales")
    original, tuned = changed(name, lambda constant: constant.endswith(parts))
    assert hash_of(tuned) == hash_of(original)


def test_the_scales_of_activations_count(hash_of):
    original, tuned = changed("minilm.static", lambda name: name.startswith("onnx::MatMul"))
    assert hash_of(tuned) == hash_of(original)
    _, calibrated = changed("minilm.static", lambda name: name.endswith("output_0_scale"))
    assert hash_of(calibrated) != hash_of(original)
