import numpy as np
import pytest

from fuseline_planner.contract.signature import Port, Signature
from fuseline_service.errors import ServiceError
from fuseline_service.models.config.interface import Interface
from fuseline_service.models.config.parsing import parse_text
from fuseline_service.store.records import TritonConfig

MODEL = Signature(
    inputs=(
        Port(name="x", datatype="FP32", shape=("n", "length", 2, 3)),
        Port(name="scale", datatype="FP32", shape=("n",)),
    ),
    outputs=(
        Port(name="label", datatype="BYTES", shape=("n",)),
        Port(name="y", datatype="FP32", shape=("n", -1)),
    ),
)


def interface(text, model=MODEL, **files):
    return Interface(TritonConfig(fields=parse_text(text), files=files), model)


def shapes(ports):
    return {port.name: port.shape for port in ports}


def test_tensors_are_reshaped_on_the_way_in_and_out():
    found = interface("""max_batch_size: 4
        input [{ name: "x" dims: [-1, 6] reshape { shape: [-1, 2, 3] } },
               { name: "scale" dims: 1 reshape { shape: [] } }]
        output { name: "label" data_type: TYPE_STRING dims: 1 }""")
    assert shapes(found.signature.inputs) == {"x": (-1, -1, 6), "scale": (-1, 1)}
    assert shapes(found.signature.outputs) == {"label": (-1, 1)}
    x = np.arange(60.0).reshape(2, 5, 6)
    given = found.to_model({"x": x, "scale": np.ones((2, 1))})
    assert (given["x"] == x.reshape(2, 5, 2, 3)).all()
    assert given["scale"].shape == (2,)
    assert found.from_model({"label": np.array(["a", "b"])})["label"].tolist() == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("text", "batched", "shape"),
    [
        ('input { name: "x" dims: [7, 2, 3] }', True, ("n", 7, 2, 3)),
        ('input { name: "x" dims: [1, -1, -1, 3] }', False, (1, "length", 2, 3)),
        ("max_batch_size: 0", None, ("n", "length", 2, 3)),
        ("instance_group {}", None, ("n", "length", 2, 3)),
    ],
)
def test_a_partial_config_is_completed_from_the_model(text, batched, shape):
    found = interface(text)
    assert (found.batched, found.signature.inputs[0].shape) == (batched, shape)
    assert found.signature.outputs == MODEL.outputs


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('input { name: "z" }', "the input 'z', which the model lacks"),
        ('output [{ name: "y" }, { name: "y" }]', "twice"),
        ('input { name: "x" data_type: TYPE_FP16 }', "is FP16, but the model's is FP32"),
        ('max_batch_size: 2 input { name: "x" dims: [-1, -1, 2, 3] }', "with the batch axis"),
        ('max_batch_size: 2 input { name: "x" dims: [-1, 2, 4] }', "n, length, 2, 3"),
        ('input { name: "x" dims: [-1, 7] reshape { shape: [-1, 2, 3] } }', "can't become"),
        ('input { name: "x" dims: [-2, 2, 3] }', "can't become"),
    ],
)
def test_a_config_that_does_not_fit_the_model_says_where(text, words):
    with pytest.raises(ServiceError, match=words):
        interface(text)


def test_a_batch_size_needs_a_batch_axis():
    fixed = Signature(inputs=(Port(name="x", datatype="FP32", shape=(1, 3)),), outputs=())
    assert interface("max_batch_size: 1", fixed).max_rows == 1
    with pytest.raises(ServiceError, match="set max_batch_size to 0"):
        interface("max_batch_size: 8", fixed)


@pytest.mark.parametrize(("rows", "words"), [((3, 3), "max_batch_size is 2"), ((1, 2), "differ")])
def test_a_request_keeps_to_the_batch_size(rows, words):
    inputs = {"x": np.ones((rows[0], 1, 2, 3)), "scale": np.ones(rows[1])}
    with pytest.raises(ServiceError, match=words):
        interface("max_batch_size: 2").to_model(inputs)


def test_an_output_that_its_reshape_does_not_describe_is_an_error():
    found = interface('max_batch_size: 2 output { name: "y" dims: [2, 2] reshape { shape: 4 } }')
    with pytest.raises(ServiceError, match=r"the shape \[1, 6\]"):
        found.from_model({"y": np.ones((1, 6))})


def test_labels_may_come_from_windows():
    found = interface('output { name: "y" label_filename: "l" }', l=b"\xef\xbb\xbfa b\r\nc\r\n")
    assert found.labels["y"][:2] == ["a b", "c"]
