"""The extents that pooling gives, against ONNX Runtime's."""

from itertools import product

import numpy as np
import pytest

from fuseline_kernels.extents import evaluate
from fuseline_planner.graph.capture import capture
from fuseline_planner.loading.load import load_model
from fuseline_planner.runtime.sessions import Session, SessionSettings
from tests.planner.building import save
from tests.planner.nets import Net

PADDINGS = [{"pads": pads} for pads in ([0, 0], [1, 1], [0, 1], [1, 0])]
PADDINGS += [{"auto_pad": "VALID"}]


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
def test_a_pooled_extent_is_what_onnx_runtime_gives(tmp_path, op_type):
    net = Net()
    x = net.input("x", 1, 1, "n")
    settings = [
        {"ceil_mode": ceil, "dilations": [dilation], **padding}
        for ceil, dilation, padding in product((0, 1), (1, 2), PADDINGS)
    ]
    settings += [{"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}]
    pooled = [
        getattr(net, op_type)(x, kernel_shape=[kernel], strides=[stride], **setting)
        for (kernel, stride), setting in product([(2, 2), (3, 2), (3, 3), (2, 3)], settings)
        if kernel >= stride or "ceil_mode" in setting
    ]
    path = save(tmp_path, net.model(*pooled))
    graph, source = capture(load_model(path)), Session(path, SessionSettings().literal())
    assert not all(guard.holds({"n": 4}) for guard in graph.assumptions)
    for n in range(5, 18):
        assert all(guard.holds({"n": n}) for guard in graph.assumptions)
        outputs = source.run({"x": np.ones((1, 1, n), np.float32)})
        assert {name: array.shape[2] for name, array in outputs.items()} == {
            value.name: evaluate(graph.values[value].shape[2], {"n": n})
            for value in graph.model.graph.outputs
        }


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
def test_a_pool_that_rounds_up_takes_less_than_one_window(tmp_path, op_type):
    net = Net()
    x = net.input("x", 1, 1, "n")
    pooled = getattr(net, op_type)(x, kernel_shape=[3], strides=[3], ceil_mode=1)
    path = save(tmp_path, net.model(pooled))
    graph, source = capture(load_model(path)), Session(path, SessionSettings().literal())
    (output,) = graph.model.graph.outputs
    for n in (1, 2):
        assert all(guard.holds({"n": n}) for guard in graph.assumptions)
        (array,) = source.run({"x": np.ones((1, 1, n), np.float32)}).values()
        assert array.shape[2] == evaluate(graph.values[output].shape[2], {"n": n}) == 1
