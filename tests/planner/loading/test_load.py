import numpy as np
import psutil
import pytest

from fuseline_planner.contract.errors import ModelError, UnsupportedModel
from fuseline_planner.loading import load
from fuseline_planner.loading.load import load_model, spilled
from fuseline_planner.loading.ports import signature_of
from fuseline_planner.loading.weights import save_model
from fuseline_planner.runtime.sessions import Session, SessionSettings
from tests.planner.building import layers, normal, parse, save

RELU = "(float[n] x) => (float[n] y) { y = Relu(x) }"
EXTERNAL = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}


def run(path, **feeds):
    return Session(path, SessionSettings(threads=1).literal()).run(feeds)


def run_loaded(path, **feeds):
    copy = path.parent / "copy" / "model.onnx"
    save_model(load_model(path), copy)
    return run(copy, **feeds)


def test_the_name_of_the_file_does_not_choose_its_format(tmp_path):
    (tmp_path / "model.json").write_bytes(parse(RELU).SerializeToString())
    assert len(load_model(tmp_path / "model.json").graph) == 1


def test_external_weights_share_one_mapping(tmp_path):
    path = save(tmp_path, layers(), **EXTERNAL)
    before = psutil.Process().num_fds()
    model = load_model(path)
    arrays = [value.const_value.numpy() for value in model.graph.initializers.values()]
    assert psutil.Process().num_fds() <= before + 1
    assert not any(array.flags.owndata for array in arrays)
    x = normal(1, 2, 32)
    np.testing.assert_allclose(run_loaded(path, x=x)["y"], run(path, x=x)["y"], atol=1e-6)


def test_a_large_files_weights_move_to_a_mapping(tmp_path, monkeypatch):
    monkeypatch.setattr(load, "_SPILL_BYTES", 1000)
    path = save(tmp_path, layers())
    model = load_model(path)
    mapped = spilled(model, path, tmp_path / "scratch")
    weights = [m.graph.initializers["w1"].const_value.numpy() for m in (model, mapped)]
    np.testing.assert_array_equal(*weights)
    assert any("scratch" in region.path for region in psutil.Process().memory_maps())


@pytest.mark.parametrize(
    ("versions", "said"), [({"opset": 99}, "opset 99"), ({"ir_version": 99}, "IR version 99")]
)
def test_a_version_that_is_too_new_is_named_with_the_newest(tmp_path, versions, said):
    with pytest.raises(UnsupportedModel, match=rf"{said}, and the newest .* is \d\d;"):
        load_model(save(tmp_path, parse(RELU, **versions)))


def test_an_opset_of_another_domain_that_is_too_new_is_named_with_the_newest(tmp_path):
    model = parse(RELU)
    model.opset_import[1].version = 99
    with pytest.raises(UnsupportedModel, match=r"ai\.onnx\.ml opset 99, and the newest .* is \d+;"):
        load_model(save(tmp_path, model))


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("y = Add(x, nowhere)", "'nowhere', which nothing in it produces"),
        ("a = Add(x, y) y = Relu(a)", "cycle"),
        ("y = Relu(x) y = Neg(x)", "malformed"),
    ],
)
def test_a_broken_graph_is_named(tmp_path, body, said):
    with pytest.raises(ModelError, match=said):
        load_model(save(tmp_path, parse(f"(float[n] x) => (float[n] y) {{ {body} }}")))


def test_the_normal_form_has_no_functions_constants_dead_nodes_or_annotations(tmp_path):
    text = """(float[n] x) => (float[n] y) <int64[7] b> {
        y = Add(b, a)
        dead = Exp(x)
        two = Constant<value_float = 2.0>()
        a = Mul(x, two)
        b = local.Negate(x)
    }
    <domain: "local", opset_import: ["" : 18]> Negate (p) => (q) { q = Neg(p) }"""
    path = save(tmp_path, parse(text))
    model = load_model(path)
    assert [node.op_type for node in model.graph] == ["Neg", "Mul", "Add"]
    assert len({node.name for node in model.graph}) == 3
    assert list(model.graph.initializers) == ["two"]
    assert model.graph[0].outputs[0].shape is None
    assert model.opset_imports[""] == 18
    assert run_loaded(path, x=np.ones(1, np.float32))["y"] == 1


def test_what_only_a_branch_reads_is_kept_and_names_become_unique(tmp_path):
    text = """(float[n] x, bool c) => (float[n] y) {
        outer = Neg(x)
        y = If(c)<
            then_branch = t () => (float[n] r) { r = Relu(outer) },
            else_branch = e () => (float[n] r) { r = Abs(outer) }>
    }"""
    path = save(tmp_path, parse(text))
    names = [node.outputs[0].name for node in load_model(path).graph.all_nodes()]
    assert len(set(names)) == len(names) == 4
    assert run_loaded(path, x=np.ones(1, np.float32), c=np.array(False))["y"] == 1


@pytest.mark.parametrize(("ir_version", "can_be_fed"), [(3, False), (4, True)])
def test_an_initializer_among_the_inputs_is_constant_only_before_ir_4(
    tmp_path, ir_version, can_be_fed
):
    text = "(float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }"
    model = load_model(save(tmp_path, parse(text, 8, ir_version, w=normal(2))))
    assert model.graph.initializers["w"].is_graph_input() == can_be_fed
    optional = [port.optional for port in signature_of(model).inputs]
    assert optional == [False] + [True] * can_be_fed


def test_the_signature_has_the_protocols_types_and_the_declared_axes(tmp_path):
    text = """(float[n, 2] x, string[?] s) => (seq(map(int64, float)) p, string[] t) {
        p = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(x)
        t = Identity(s)
    }"""
    signature = signature_of(load_model(save(tmp_path, parse(text))))
    ports = [(p.datatype, p.shape) for p in (*signature.inputs, *signature.outputs)]
    assert ports == [("FP32", ("n", 2)), ("BYTES", (-1,)), ("SEQUENCE", None), ("BYTES", None)]


@pytest.mark.parametrize(
    ("ports", "said"),
    [
        ("map(int64, float) x", "is a map"),
        ("float8e4m3fn[n] x", "FLOAT8E4M3FN"),
        ("bfloat16[n] x, string[n] s", "bfloat16 tensors in one request with strings"),
    ],
)
def test_inputs_that_no_request_can_carry_are_refused(tmp_path, ports, said):
    path = save(tmp_path, parse(f"({ports}) => (float[n] y) {{ y = Cast<to = 1>(x) }}"))
    with pytest.raises(UnsupportedModel, match=said):
        signature_of(load_model(path))
