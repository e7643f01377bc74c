import os
import resource

import numpy as np
import onnx
import psutil
import pytest
from onnx.helper import make_attribute, make_sparse_tensor
from onnx.numpy_helper import from_array

from fuseline_planner.contract.errors import MissingData, ModelError, ModelTooLarge
from fuseline_planner.loading.load import load_model
from tests.planner.building import parse, save
from tests.planner.loading.test_load import run_loaded

WEIGHT = np.float32([3, 5, 7])
PORTS = "(float[3] x, bool c) => (float[3] y)"
FUNCTION = '<domain: "local", opset_import: ["" : 18]>'
BRANCHES = """y = If(c)<then_branch = t () => (float[3] r) { r = Add(x, w) },
                        else_branch = e () => (float[3] r) { r = Neg(x) }>"""


def external(location="sub/w.bin", name="w", dims=(3,), kind=onnx.TensorProto.FLOAT, **entries):
    tensor = onnx.TensorProto(name=name, data_type=kind, dims=dims, data_location="EXTERNAL")
    for key, value in {"location": location, "offset": 8, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def sparse(values):
    return make_sparse_tensor(values, from_array(np.arange(3)), [3])


def initializer(tensor):
    model = parse(f"{PORTS} {{ y = Add(x, w) }}")
    model.graph.initializer.append(tensor)
    return model


def sparse_initializer(tensor):
    model = parse(f"{PORTS} {{ y = Add(x, w) }}")
    model.graph.sparse_initializer.append(sparse(tensor))
    return model


def attribute(tensor, name="value"):
    model = parse(f"{PORTS} {{ w = Constant() y = Add(x, w) }}")
    model.graph.node[0].attribute.append(make_attribute(name, tensor))
    return model


def sparse_attribute(tensor):
    return attribute(sparse(tensor), "sparse_value")


def subgraph(tensor):
    model = parse(f"{PORTS} {{ {BRANCHES} }}")
    model.graph.node[0].attribute[0].g.initializer.append(tensor)
    return model


def sparse_in_subgraph(tensor):
    model = parse(f"{PORTS} {{ {BRANCHES} }}")
    model.graph.node[0].attribute[0].g.sparse_initializer.append(sparse(tensor))
    return model


def function(tensor, body="w = Constant() y = Add(x, w)"):
    model = parse(f"{PORTS} {{ y = local.F(x, c) }} {FUNCTION} F (x, c) => (y) {{ {body} }}")
    if tensor:
        model.functions[0].node[0].attribute.append(make_attribute("value", tensor))
    return model


def subgraph_of_function(tensor):
    model = function(None, BRANCHES)
    model.functions[0].node[0].attribute[0].g.initializer.append(tensor)
    return model


def default_of_function(tensor):
    model = function(None, "w = Constant<value: tensor = @given>() y = Add(x, w)")
    model.functions[0].attribute_proto.append(make_attribute("given", tensor))
    return model


PLACES = [
    initializer,
    sparse_initializer,
    attribute,
    sparse_attribute,
    subgraph,
    sparse_in_subgraph,
    function,
    subgraph_of_function,
    default_of_function,
]


@pytest.fixture
def write(tmp_path):
    """Puts a model beside sub/w.bin. The folder above has a w.bin too."""
    (tmp_path / "upload/sub").mkdir(parents=True)
    for name in ("w.bin", "upload/sub/w.bin"):
        (tmp_path / name).write_bytes(bytes(8) + WEIGHT.tobytes())
    return lambda model: save(tmp_path / "upload", model)


@pytest.mark.parametrize("place", PLACES)
def test_a_weight_in_a_sub_folder_is_read_wherever_its_tensor_sits(write, place):
    feeds = {"x": np.ones(3, np.float32), "c": np.array(True)}
    np.testing.assert_array_equal(run_loaded(write(place(external())), **feeds)["y"], WEIGHT + 1)


@pytest.mark.parametrize("place", PLACES)
def test_a_weight_is_checked_wherever_its_tensor_sits(write, place):
    for tensor, said in [
        (external("../w.bin"), "outside the model's folder"),
        (external("other.bin"), r"'other\.bin' is missing"),
        (external(offset=9), r"'sub/w\.bin' is cut short: it has 20 bytes, .* ends at byte 21"),
    ]:
        with pytest.raises(ModelError, match=said):
            load_model(write(place(tensor)))


def test_a_sparse_tensors_indices_and_an_attribute_of_another_type_are_checked(write):
    indices, disguised = sparse_initializer(from_array(WEIGHT, "w")), attribute(external("/w.bin"))
    indices.graph.sparse_initializer[0].indices.CopyFrom(external("../w.bin"))
    disguised.graph.node[0].attribute[0].type = onnx.AttributeProto.INT
    for model in (indices, disguised):
        with pytest.raises(ModelError, match="outside the model's folder"):
            load_model(write(model))


@pytest.mark.parametrize(
    "location", ["{root}/w.bin", "{root}/upload/sub/w.bin", "sub/../sub/w.bin", "..\\w", "C:\\w"]
)
def test_an_absolute_location_or_one_with_two_dots_is_refused(write, tmp_path, location):
    with pytest.raises(ModelError, match="outside the model's folder"):
        load_model(write(initializer(external(location.format(root=tmp_path)))))


@pytest.mark.parametrize(
    ("target", "location"), [("../w.bin", "link"), ("..", "link/w.bin"), ("sub/w.bin", "link")]
)
def test_a_link_is_refused_with_the_remedy_for_a_hubs_cache(write, tmp_path, target, location):
    (tmp_path / "upload/link").symlink_to(target)
    with pytest.raises(ModelError, match=r"symbolic link.*cp -rL.*hf download --local-dir"):
        load_model(write(initializer(external(location))))


def test_the_model_and_its_folder_may_be_reached_by_links(write, tmp_path):
    write(initializer(external())).rename(tmp_path / "blob")
    (tmp_path / "upload/model.onnx").symlink_to(tmp_path / "blob")
    (tmp_path / "alias").symlink_to("upload")
    weight = load_model(tmp_path / "alias/model.onnx").graph.initializers["w"]
    np.testing.assert_array_equal(weight.const_value.numpy(), WEIGHT)


@pytest.mark.parametrize(
    ("faults", "said"),
    [
        ({"offset": -4}, "not a valid byte count"),
        ({"offset": "0_8"}, "not a valid byte count"),
        ({"offset": 2**64 + 8}, "not a valid byte count"),
        ({"offset": 2**63}, "cut short"),
        ({"length": 8}, "a length of 8 bytes, but its shape takes 12"),
        ({"dims": (2**62, 4)}, "cut short"),
        ({"dims": (-1, -3)}, "negative size"),
        ({"kind": onnx.TensorProto.STRING}, "can't be stored in a data file"),
        ({"basepath": ".."}, "'basepath', which ONNX does not define"),
        ({"location": ""}, "names no data file"),
        ({"location": "*/_ORT_MEM_ADDR_/*"}, "names no data file"),
        ({"location": "sub"}, "is missing"),
        ({"location": "x" * 300}, "too long"),
        ({"location": "weights/model.onnx"}, "its name must include the folder"),
    ],
)
def test_a_faulty_entry_is_named(write, faults, said):
    with pytest.raises(ModelError, match=said):
        load_model(write(initializer(external(**faults))))


def test_a_second_location_is_refused(write):
    tensor = external()
    tensor.external_data.add(key="location", value="../w.bin")
    with pytest.raises(ModelError, match="'location' twice"):
        load_model(write(initializer(tensor)))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (b"<!doctype html><title>Not found</title>", "is an HTML page"),
        (b"", "is cut short: it has 0 bytes"),
    ],
)
def test_a_failed_download_is_not_taken_for_weights(write, tmp_path, content, said):
    (tmp_path / "upload/sub/w.bin").write_bytes(content)
    with pytest.raises(MissingData, match=rf"'sub/w\.bin' {said}"):
        load_model(write(initializer(external())))


def test_a_sparse_tensor_is_zero_elsewhere_and_may_not_expand_without_bound(write):
    model = sparse_initializer(from_array(np.float32([5]), "w"))
    model.graph.sparse_initializer[0].indices.CopyFrom(from_array(np.int64([1])))
    feeds = {"x": np.zeros(3, np.float32), "c": np.array(True)}
    assert run_loaded(write(model), **feeds)["y"].tolist() == [0, 5, 0]
    model.graph.sparse_initializer[0].dims[0] = 2**32
    with pytest.raises(ModelTooLarge, match="'w' expands to more than 2 GiB"):
        load_model(write(model))


def test_there_may_be_more_data_files_than_descriptors(write, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    count = 2 * psutil.Process().num_fds() + 50
    names = [f"w{number}" for number in range(count)]
    model = parse(f"{PORTS} {{ y = Sum(x, {', '.join(names)}) }}")
    for name in names:
        os.link(tmp_path / "w.bin", tmp_path / "upload" / name)
        model.graph.initializer.append(external(name, name))
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, limits[1]))
    try:
        weights = load_model(write(model)).graph.initializers.values()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    np.testing.assert_array_equal(sum(w.const_value.numpy() for w in weights), count * WEIGHT)
