import numpy as np
import onnx
import pytest
from onnx import helper

from fuseline_planner.runtime.failures import SessionFailure
from tests.planner.building import parse
from tests.planner.nets import Net
from tests.planner.unverified import Unverified, checked


def test_the_shape_of_a_fused_away_tensor_comes_from_the_inputs():
    net = Net(opset=11)
    product = net.input("x", "batch", "seq", 4).cut(1, 0, 9, 2) @ net.weight(4, 6)
    plan = checked(net, net.Relu(product), net.ConstantOfShape(net.Shape(product)) + 1.0)
    assert "MatMul" not in plan.left


def test_a_type_taken_from_a_fused_away_tensor_does_not_bring_it_back():
    net = Net()
    product = net.input("x", "seq", 4) @ net.weight(4, 6)
    plan = checked(net, net.Relu(product), net.CastLike(net.input("n", 3, dtype=np.int32), product))
    assert plan.left == {"Cast"}


def test_layers_that_share_a_weight_share_its_packed_copy():
    net = Net()
    weight = net.weight(4, 4)
    plan = checked(net, net.Relu(net.Relu(net.input("x", "seq", 4) @ weight) @ weight))
    assert (plan.engines, len(plan.lowered.graph.initializers)) == ({"linear_epilogue": 2}, 1)


def test_axes_that_were_declared_equal_are_checked():
    net = Net()
    x, y = net.input("x", "seq", 4), net.input("y", "seq", 4)
    plan = Unverified(net.model(net.linear(x, 4, 6), net.Softmax(y)))
    with pytest.raises(SessionFailure, match="the plan expects"):
        plan.planned.run(plan.feeds() | {"y": np.ones((2, 4), np.float32)})


def test_a_wrong_value_info_is_not_trusted():
    net = Net()
    middle = net.Softmax(net.input("x", "seq", 4))
    model = net.model(net.linear(middle, 4, 6))
    model.graph.value_info.append(helper.make_tensor_value_info(middle.name, 1, [11, 4]))
    assert Unverified(model).agrees(seq=3).engines == {"linear_epilogue": 1}


def test_a_body_serves_unchanged_and_may_read_a_kernels_result():
    model = parse(
        """(float[seq, 4] x, bool flag) => (float[seq, 4] y) {
            product = MatMul(x, w)
            active = Relu(product)
            y = If(flag) <then_branch = a () => (float[seq, 4] t) { t = MatMul(product, w) },
                          else_branch = b () => (float[seq, 4] e) { e = Neg(active) }>
        }""",
        w=np.eye(4, dtype=np.float32) + 1,
    )
    plan = Unverified(model)
    for flag in (True, False):
        plan.agrees({"flag": np.array(flag)})
    assert plan.left == {"If"}
    assert plan.only("portable").note == "control-flow bodies are left to ONNX Runtime"


def test_a_local_function_is_fused_like_its_body():
    model = parse(
        "(float[seq, 4] x) => (float[seq, 4] y) { y = local.Layer(x, w) }", w=np.eye(4, dtype="f")
    )
    model.functions.append(
        onnx.parser.parse_function(
            '<domain: "local", opset_import: ["" : 18]>'
            "Layer (a, b) => (c) { p = MatMul(a, b) c = Relu(p) }"
        )
    )
    assert Unverified(model).agrees().left == set()


@pytest.mark.parametrize(
    ("opset", "spell", "note"),
    [
        (9, lambda net, x: net.linear(x, 4, 6), "before opset 11"),
        (
            20,
            lambda net, x: net.FusedGemm(
                x, net.weight(4, 4), activation="Relu", domain="com.microsoft"
            ),
            "already fused",
        ),
        (20, lambda net, x: net.QuantizeLinear(x, 0.1).cast(np.float32), "quantised"),
    ],
)
def test_the_plan_says_what_serves_unchanged(opset, spell, note):
    net = Net(opset)
    assert note in checked(net, spell(net, net.input("x", "seq", 4))).only("portable").note


def test_a_deep_model_does_not_exhaust_the_stack():
    net = Net()
    x = net.input("x", "seq", 4)
    for _ in range(1200):
        x = net.Softmax(x).transpose(0, 1)
    for _ in range(1200):
        x = net.Identity(x)
    assert checked(net, net.linear(x, 4, 4)).engines == {"linear_epilogue": 1}


def test_an_output_may_be_an_input_a_weight_or_a_view_of_another():
    model = parse(
        """(float[seq, 4] x) => (float[seq, 4] x, float[4, 4] w, float[seq, 4] y, float[4, seq] t) {
            y = MatMul(x, w)
            t = Transpose(y)
        }""",
        w=np.eye(4, dtype=np.float32) + 1,
    )
    assert Unverified(model).agrees().left == {"Transpose"}
