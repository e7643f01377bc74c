"""Each partition's estimated arithmetic, and the share of it that runs on our kernels."""

import numpy as np
import pytest

from fuseline_planner.contract.engines import ENGINE_NAMES
from fuseline_planner.contract.plan import work_of
from tests.planner.building import FIXTURES, normal, parse, save
from tests.planner.decisions.test_report import described
from tests.planner.nets import Net

ROWS, WIDTH = 2 * 128, 64  # the large request of tuning on a CPU
PRODUCT = 2 * ROWS * WIDTH * WIDTH
MICROSOFT = {"domain": "com.microsoft"}
BYTES = np.ones((WIDTH, WIDTH), np.uint8)
SCALE = (np.float32(0.1), np.uint8(0))


def work(folder, model, **options):
    return work_of(described(save(folder, model), **options))


def test_a_product_counts_twice_for_each_multiply_add_and_a_view_not_at_all(tmp_path):
    net = Net()
    x = net.input("x", "batch", "seq", WIDTH).transpose(1, 0, 2)
    y = net.Sin(net.linear(x, WIDTH, WIDTH).reshape(-1, WIDTH))
    assert work(tmp_path, net.model(y)) == (PRODUCT + ROWS * WIDTH, PRODUCT + 2 * ROWS * WIDTH)


def quantised(net, x):
    return net.QuantizeLinear(x, *SCALE)


def image(x):
    return x.transpose(0, 2, 1).unsqueeze(3)


LEFT_TO_ORT = {
    "MatMulInteger": (lambda net, x: net.MatMulInteger(quantised(net, x), BYTES), PRODUCT),
    "QLinearMatMul": (
        lambda net, x: net.QLinearMatMul(quantised(net, x), *SCALE, BYTES, *SCALE, *SCALE),
        PRODUCT + 3 * ROWS * WIDTH,  # with one dequantising and two quantising steps
    ),
    "MatMulNBits": (
        lambda net, x: net.MatMulNBits(
            x,
            np.ones((WIDTH, 2, 16), np.uint8),
            net.weight(2 * WIDTH),
            **MICROSOFT | {"K": WIDTH, "N": WIDTH, "bits": 4, "block_size": 32},
        ),
        PRODUCT,
    ),
    "QAttention": (
        lambda net, x: net.QAttention(
            quantised(net, x),
            np.ones((WIDTH, 3 * WIDTH), np.uint8),
            net.weight(3 * WIDTH),
            SCALE[0],
            SCALE[0],
            num_heads=4,
            **MICROSOFT,
        ),
        # It is rewritten as standard operators, which take three more operations for each
        # element of a projection, and two for each score.
        3 * (PRODUCT + 3 * ROWS * WIDTH) + 4 * ROWS * WIDTH * 128 + 2 * 4 * ROWS * 128,
    ),
    "Conv": (lambda net, x: net.Conv(image(x), net.weight(WIDTH, WIDTH, 1, 1)), PRODUCT),
    "ConvInteger": (
        lambda net, x: net.ConvInteger(quantised(net, image(x)), BYTES[..., None, None]),
        PRODUCT,
    ),
    "ConvTranspose": (
        lambda net, x: net.ConvTranspose(image(x), net.weight(WIDTH, WIDTH, 2, 2), strides=[2, 2]),
        4 * PRODUCT,
    ),
    "LSTM": (
        lambda net, x: net.LSTM(
            x, *(net.weight(1, 4 * WIDTH, WIDTH) for _ in "WR"), hidden_size=WIDTH
        ),
        8 * PRODUCT,
    ),
    "Einsum of three": (
        lambda net, x: net.Einsum(
            x, net.weight(WIDTH, WIDTH), net.weight(WIDTH), equation="...i,io,o->...o"
        ),
        1.5 * PRODUCT,
    ),
}


@pytest.mark.parametrize(("product", "flops"), LEFT_TO_ORT.values(), ids=LEFT_TO_ORT)
def test_a_product_that_is_left_to_onnx_runtime_counts_in_full(tmp_path, product, flops):
    net = Net()
    x = net.LayerNormalization(net.input("x", "batch", "seq", WIDTH), net.weight(WIDTH))
    others = [name for name in ENGINE_NAMES if name != "residual_norm"]
    ours, total = work(tmp_path, net.model(product(net, x)), disabled_engines=others)
    assert ours == ROWS * WIDTH
    assert total == pytest.approx(flops, rel=0.02)


@pytest.mark.parametrize(
    ("node", "products"),
    [
        (
            """If(flag) <
                then_branch = one () => (float[n, m, 64] a) { a = MatMul(x, w) },
                else_branch = two () => (float[n, m, 64] c) { b = MatMul(x, w) c = MatMul(b, w) }
            >""",
            2,
        ),
        (
            """Loop(five, flag, x) <
                body = step (int64 i, bool go, float[n, m, 64] a) => (bool on, float[n, m, 64] b) {
                    on = Identity(go)
                    b = MatMul(a, w)
                }
            >""",
            5,
        ),
    ],
    ids=["If", "Loop"],
)
def test_a_body_counts_and_so_does_what_follows_it_with_no_known_shape(tmp_path, node, products):
    text = f"""(float[n, m, 64] x, bool flag) => (float[n, m, 64] z) {{
        y = {node}
        z = MatMul(y, w)
    }}"""
    model = parse(text, w=normal(WIDTH, WIDTH), five=np.int64(5))
    assert work(tmp_path, model) == (0, (products + 1) * PRODUCT)


def test_sizes_that_only_a_run_can_tell_do_not_inflate_what_follows(tmp_path):
    net = Net()
    x = net.input("x", "batch", "seq", WIDTH)
    target = net.Concat(net.input("sizes", 2, dtype=np.int64), [WIDTH], axis=0)
    y = net.Reshape(x, target) @ net.weight(WIDTH, WIDTH)
    assert work(tmp_path, net.model(y)).total == pytest.approx(PRODUCT, rel=0.02)


def test_preparing_a_weight_is_no_work_of_a_request(tmp_path):
    net = Net()
    y = net.input("x", 1, WIDTH) @ net.Sin(net.weight(WIDTH, WIDTH))
    assert work(tmp_path, net.model(y)).total == 2 * WIDTH * WIDTH


def test_a_transformer_is_nearly_all_ours_and_a_convolutional_network_is_not():
    ours, total = work_of(described(FIXTURES / "minilm.script.onnx"))
    assert ours > 0.95 * total
    ours, total = work_of(described(FIXTURES / "resnet50.script.onnx"))
    assert ours < 0.05 * total
