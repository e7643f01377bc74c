"""How a convolution's activation is divided between ONNX Runtime and our kernels."""

import pytest

from fuseline_planner.loading.load import load_model
from fuseline_planner.pipeline.recognition import recognise
from tests.planner.building import save
from tests.planner.nets import Net
from tests.planner.unverified import checked

ACTIVATIONS = {
    "silu": Net.silu,
    "gelu": Net.gelu,
    "gelu_tanh": Net.gelu_tanh,
    "hardswish": lambda net, x: x * net.HardSigmoid(x, alpha=1 / 6),
}


def block(net, activation):
    x = net.input("x", "batch", 6, "height", "width")
    return activation(net, net.Conv(x, net.weight(6, 6, 1, 1), net.weight(6)) + x)


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_on_a_cpu_the_convolution_is_inherited_and_its_activation_is_our_kernel(activation):
    net = Net()
    plan = checked(net, block(net, activation))
    assert "cpu" in plan.only("convolution").inherited_on
    assert (plan.engines, plan.left) == ({"elementwise": 1}, {"Conv", "Add"})


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh"])
def test_on_cuda_the_convolution_and_its_activation_are_one_kernel(tmp_path, name):
    net = Net()
    model = load_model(save(tmp_path, net.model(block(net, ACTIVATIONS[name]))))
    [part] = recognise(model, "cuda")[1].partitions
    assert (part.engine, part.calls[0].problem.activation) == ("convolution", name)
    assert "cuda" not in part.inherited_on
