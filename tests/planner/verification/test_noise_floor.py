"""Right kernels must keep their place in models that amplify rounding, or add it up."""

import numpy as np
import pytest
from onnxruntime.quantization import quantize_dynamic

from tests.planner.building import FIXTURES, Workshop, outcomes
from tests.planner.faulty import Wrong
from tests.planner.nets import Net


def test_a_model_with_only_integer_inputs_gets_its_true_noise_floor(tmp_path):
    net = Net()
    x = net.Gather(net.weight(50, 32), net.input("ids", "batch", "seq", dtype=np.int64))
    for _ in range(7):
        x = net.Sin(net.linear(x, 32, 32) * 6.0)
    shop = Workshop(tmp_path, net.model(x))
    plan = shop.build().plan
    assert set(outcomes(plan)) == {"applied"}
    assert plan.verification.scope == "model"
    assert plan.verification.noise_floor > plan.verification.tolerance
    without_kernels = shop.build(disabled_engines=["linear_epilogue", "elementwise"]).plan
    assert without_kernels.verification.noise_floor > plan.verification.tolerance


@pytest.mark.parametrize(
    ("nodes", "tolerance"), [(2000, 3e-5), pytest.param(10_000, None, marks=pytest.mark.slow)]
)
def test_rounding_that_adds_up_along_a_chain_is_no_mismatch(tmp_path, nodes, tolerance):
    net = Net()
    x = net.input("x", "rows", 16)
    for _ in range(nodes // 2):
        x = -net.Tanh(x)
    plan = Workshop(tmp_path, net.model(x)).build(tolerance=tolerance).plan
    assert set(outcomes(plan)) == {"applied"}
    check = plan.verification
    assert check.scope == "model"
    assert check.relative_error <= max(check.tolerance, 4 * check.noise_floor)
    assert check.noise_floor < nodes * np.finfo(np.float32).eps


@pytest.mark.parametrize("seed", range(4))
def test_roundings_that_a_right_kernel_turns_in_a_quantiser_are_no_mismatch(tmp_path, seed):
    net = Net(seed=seed)
    x = net.input("x", "batch", "seq", 64)
    for _ in range(3):
        x = net.DequantizeLinear(net.QuantizeLinear(net.linear(x, 64, 64), 0.02), 0.02)
    # It is within a partition's tolerance, yet turns far more roundings than one ulp does.
    backend = Wrong(1 + 6e-6, lambda *_: True)
    plan = Workshop(tmp_path, net.model(x)).build(backend=backend).plan
    assert set(outcomes(plan)) == {"applied"}
    assert "each kernel was checked alone, on the activations" in plan.verification.note
    assert plan.runtime.ort_fusions


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minilm.script", "smollm.script"])
def test_a_quantised_model_keeps_its_kernels_and_onnx_runtimes_fusions(tmp_path, name):
    quantize_dynamic(FIXTURES / f"{name}.onnx", tmp_path / "quantised.onnx")
    plan = Workshop(tmp_path, tmp_path / "quantised.onnx").build().plan
    assert plan.counts.applied > 0
    assert plan.counts.fallback == 0
    assert plan.runtime.ort_fusions
