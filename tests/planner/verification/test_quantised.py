"""Quantised partitions: rounding is no mismatch, and it hides no defect."""

from dataclasses import replace

import numpy as np
import pytest

from fuseline_kernels.cpu.backend import CpuBackend
from fuseline_kernels.problems.quantisation import Grid
from fuseline_planner.verification.partition_verifier import PartitionVerifier
from tests.planner import quantising
from tests.planner.building import FIXTURES, Workshop, normal, outcomes, parse
from tests.planner.nets import Net

DEPTH, WIDTH = 128, 48
PORTS = f"(float[batch, seq, {DEPTH}] x) => (float[batch, seq, {WIDTH}] y)"
INTEGERS = np.rint(normal(DEPTH, WIDTH) * 15).astype(np.int8)
ROWS, PRODUCTS = Grid(1 / 32, -128, 127), Grid(1 / 16, -128, 127)
SCALE = np.float32(0.0123)


def dynamic(integers=INTEGERS):
    nodes = """q, step, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, integers, zero, three)
        floats = Cast<to = 1>(sums)  both = Mul(step, scale)  y = Mul(floats, both)"""
    return parse(f"{PORTS} {{ {nodes} }}", integers=integers, scale=SCALE, three=np.int8(3))


def static(scale=SCALE):
    nodes = """q = QuantizeLinear(x, rows, zero)  r = DequantizeLinear(q, rows, zero)
        w = DequantizeLinear(integers, scale, three)  p = MatMul(r, w)
        s = QuantizeLinear(p, products, zero)  y = DequantizeLinear(s, products, zero)"""
    grids = {"rows": np.float32(ROWS.scale), "products": np.float32(PRODUCTS.scale)}
    zeros = {"zero": np.int8(0), "three": np.int8(3)}
    return parse(f"{PORTS} {{ {nodes} }}", integers=INTEGERS, scale=scale, **grids | zeros)


def by_block():
    sizes = f"K = {DEPTH}, N = {WIDTH}, bits = 8, block_size = 32, accuracy_level = 4"
    model = parse(
        f"{PORTS} {{ y = com.microsoft.MatMulNBits<{sizes}>(x, integers, scales, zeros) }}",
        integers=(INTEGERS.T.view(np.uint8) ^ 128).reshape(WIDTH, -1, 32),
        scales=np.full((WIDTH, DEPTH // 32), SCALE),
        zeros=np.full((WIDTH, DEPTH // 32), 131, np.uint8),
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def floats(weight=None):
    weight = normal(DEPTH, WIDTH) if weight is None else weight
    return parse(f"{PORTS} {{ y = MatMul(x, w) }}", w=weight)


class Changed(CpuBackend):
    """Its kernels get one array of the weights changed."""

    def __init__(self, name, change):
        super().__init__()
        self.array, self.change = name, change

    def pack(self, problem, candidate, weights):
        if self.array in weights:
            weights = {**weights, self.array: self.change(weights[self.array].copy())}
        return super().pack(problem, candidate, weights)


def one_more_in_a_column(array):
    array[..., -1] += 1
    return array


def product(plan):
    [partition] = (part for part in plan.partitions if part.engine == "linear_epilogue")
    return partition


def assert_caught_alone(plan):
    assert product(plan).fallback.code == "mismatch"
    assert product(plan).fallback.message.startswith("the kernel differs from its source nodes")
    assert plan.counts.unexpected_fallback == 1


@pytest.mark.parametrize("model", [dynamic, static, by_block])
def test_a_right_kernel_is_applied_and_a_zero_point_that_is_one_off_is_caught(tmp_path, model):
    shop = Workshop(tmp_path, model())
    assert set(outcomes(shop.build().plan)) == {"applied"}
    assert_caught_alone(shop.build(backend=Changed("zero_point0", one_more_in_a_column)).plan)


@pytest.mark.parametrize("model", [dynamic, by_block])
def test_rounded_rows_do_not_loosen_the_tolerance(tmp_path, model):
    backend = Changed("scale0", lambda scales: scales * np.float32(1.0001))
    assert_caught_alone(Workshop(tmp_path, model()).build(backend=backend).plan)


def test_rows_that_may_be_rounded_by_block_need_not_be(tmp_path):
    plan = Workshop(tmp_path, by_block()).build(precision="fp32").plan
    assert outcomes(plan) == ["applied"]


def test_saturation_that_only_extreme_rows_bring_about_is_caught(tmp_path, monkeypatch):
    integers = INTEGERS.copy()
    integers[:2, 0] = 65  # their sum passes 16 bits only if both rows' integers are over 250

    class InNumPy:
        def __init__(self, most):
            self.most, self.input_shapes = most, {"x": []}

        def run(self, feeds):
            grid = Grid.spanning(feeds["x"])
            rows = np.rint(grid.rounded(feeds["x"]) / grid.scale) - grid.lowest
            terms = rows[..., None] * integers
            pairs = np.clip(terms[..., ::2, :] + terms[..., 1::2, :], -self.most - 1, self.most)
            zeros = grid.lowest * (integers - 3).sum(0) - 3 * rows.sum(-1, keepdims=True)
            return {"y": ((pairs.sum(-2) + zeros) * grid.scale * SCALE).astype(np.float32)}

    shop = Workshop(tmp_path, dynamic(integers))
    monkeypatch.setattr(PartitionVerifier, "_open", lambda *_: (InNumPy(2**31 - 1), False))
    assert outcomes(shop.build().plan) == ["applied"]
    monkeypatch.setattr(PartitionVerifier, "_open", lambda *_: (InNumPy(2**15 - 1), False))
    assert_caught_alone(shop.build().plan)


def test_ties_that_are_rounded_the_other_way_are_no_mismatch(tmp_path):
    """With this scale one product in 32 is a tie, and the kernel's is a few ulps too high."""
    backend = Changed("scale0", lambda scales: scales * np.float32(1 + 2**-21))
    plan = Workshop(tmp_path, static(np.float32(1 / 16))).build(backend=backend).plan
    assert set(outcomes(plan)) == {"applied"}
    assert plan.verification.relative_error > 1e-4


def test_ties_do_not_excuse_a_smaller_error_in_the_other_results(tmp_path):
    class OffTheGrid(CpuBackend):
        def build(self, problem, candidate):
            wider = replace(PRODUCTS, scale=PRODUCTS.scale * 1.0001)
            return super().build(replace(problem, product_grids=(wider,)), candidate)

    plan = Workshop(tmp_path, static(np.float32(1 / 16))).build(backend=OffTheGrid()).plan
    assert_caught_alone(plan)
    assert "where no rounding is near a tie" in product(plan).fallback.message


@pytest.mark.parametrize(
    "change",
    [lambda weight: weight * np.float32(1.05), lambda weight: weight + 1 / 28],
    ids=["scale", "zero point"],
)
def test_at_precision_int8_a_defect_inside_the_tolerance_is_told_from_the_loss(tmp_path, change):
    shop = Workshop(tmp_path, floats())
    plan = shop.build(precision="int8").plan
    assert outcomes(plan) == ["applied"]
    assert 1e-3 < plan.verification.relative_error < plan.verification.tolerance == 8e-2
    assert_caught_alone(shop.build(precision="int8", backend=Changed("weight0", change)).plan)


def test_at_precision_int8_a_large_loss_that_rounding_explains_is_no_defect(tmp_path):
    """The weights are large where the rows are small, so the rows' rounding counts for much."""
    weight = normal(DEPTH, WIDTH)
    weight[0] = 0
    sample = {"x": normal(2, 9, DEPTH)}
    sample["x"][..., 0] = 300
    plan = Workshop(tmp_path, floats(weight)).build(precision="int8", samples=[sample]).plan
    assert plan.counts.unexpected_fallback == 0
    assert plan.verification.relative_error < plan.verification.tolerance
    assert product(plan).note


@pytest.mark.slow
def test_the_plan_gives_the_noise_of_a_quantiser_that_one_ulp_does_not_turn(tmp_path):
    plan = (
        Workshop(tmp_path, FIXTURES / "published/minilm.static.onnx")
        .build(backend=Changed("scale0", lambda scales: scales * np.float32(1 + 2**-19)))
        .plan
    )
    assert plan.counts.fallback == 0 and plan.batching.enabled
    assert plan.verification.noise_floor > 1e-3
    assert "it quantises activations" in plan.verification.note
    assert "each kernel was checked alone" in plan.verification.note


def test_a_models_own_input_may_be_rounded_by_block_where_ort_leaves_it_in_floats(tmp_path):
    net = Net()
    x = net.input("x", "batch", "seq", DEPTH)
    # ORT ignores the accuracy level if the zero points are floats.
    y = quantising.by_block(net, x, DEPTH, WIDTH, zeros="float", accuracy_level=4)
    shop = Workshop(tmp_path, net.model(y))
    assert outcomes(shop.build().plan) == ["applied"]
    assert 0 < shop.error({"x": normal(2, 9, DEPTH)}) < 1 / 127
