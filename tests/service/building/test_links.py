"""What a build has verified loads in a worker, wherever the model keeps its weights."""

import numpy as np
import onnx
import pytest

from fuseline_service.building.links import linkable
from tests.service.harness import parse, running
from tests.service.s3 import BUCKET, seaweed

WEIGHT = np.random.default_rng(0).standard_normal((64, 64), np.float32)
# An `If` on data is not opened. The gate is fused on the word that `a` and `b` have one shape.
BRANCHES = """g (float[n, 64] a, float[n, 64] b) => (float[n, 64] y) <float zero = {0}> {
    tanh = Tanh(a)  shifted = Add(a, b)  gated = Mul(tanh, shifted)
    total = ReduceSum<keepdims = 0>(a)
    positive = Greater(total, zero)
    y = If(positive) <
        then_branch = first () => (float[n, 64] p) { p = MatMul(gated, w_then) },
        else_branch = second () => (float[n, 64] q) { q = MatMul(gated, w_else) }>
}"""


def branches():
    model = onnx.load_from_string(parse(BRANCHES))
    for branch, sign in zip(model.graph.node[-1].attribute, (1, -1), strict=True):
        name = branch.g.node[0].input[1]
        branch.g.initializer.append(onnx.numpy_helper.from_array(sign * WEIGHT, name))
    return model


def save_apart(model, folder):
    path = folder / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights", convert_attribute=True)
    return path


def check_answers(service, name):
    for sign in (1, -1):
        a = np.full((2, 64), sign / 2, np.float32)
        for b in (a, a[:1]):  # the second is for the source model
            expected = np.tanh(a) * (a + b) @ (sign * WEIGHT)
            np.testing.assert_allclose(service.answer(name, {"a": a, "b": b}), expected, atol=1e-4)
    assert service.metric("fuseline_runtime_fallbacks_total", model=name) == 2


def upload_apart(service, name, folder):
    model = save_apart(branches(), folder).read_bytes()
    service.serve(name, model, data={"weights": (folder / "weights").read_bytes()})


@pytest.mark.slow
def test_branches_with_weights_of_their_own_are_served(service):
    service.serve("branches", branches().SerializeToString())
    check_answers(service, "branches")


def test_branches_with_weights_in_a_data_file_are_served_by_the_source_too(service, tmp_path):
    upload_apart(service, "branches-apart", tmp_path)
    check_answers(service, "branches-apart")


@pytest.fixture(params=["folder", "bucket"])
def shared_store(request, tmp_path):
    """Its URL, and the environment that a replica needs for it."""
    (folder := tmp_path / "shared").mkdir()
    if request.param == "folder":
        yield str(folder), {}
    else:
        with seaweed(folder) as s3:
            yield f"s3://{BUCKET}/branches", s3.environment


@pytest.mark.slow
def test_they_are_served_from_the_cache_and_by_another_replica(shared_store, tmp_path):
    url, credentials = shared_store

    def replica(name, **environment):
        (tmp_path / name).mkdir(exist_ok=True)
        return running(tmp_path / name, "--store", url, environment=credentials | environment)

    with replica("first") as service:
        upload_apart(service, "branches", tmp_path)
    with replica("first", FUSELINE_MAX_BUILD_SECONDS="0.001") as service:
        check_answers(service, "branches")
    with replica("second") as service:
        check_answers(service, "branches")


def test_only_weights_of_the_main_graph_may_lie_behind_links(tmp_path):
    product = "g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }"
    weight = onnx.numpy_helper.from_array(WEIGHT, "w")
    initializer, attribute = (onnx.load_from_string(parse(product)) for _ in range(2))
    initializer.graph.initializer.append(weight)
    attribute.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=weight))
    for number, (model, expected) in enumerate(
        [(initializer, True), (attribute, False), (branches(), False)]
    ):
        (folder := tmp_path / str(number)).mkdir()
        assert linkable(save_apart(model, folder)) is expected
