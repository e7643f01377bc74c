"""Every way to ask ONNX Runtime for a product of 8-bit integers, with the answer from NumPy."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

ROWS, DEPTH, WIDTH = 4, 64, 16
CONTRIB = "com.microsoft"
STEP = 32768.0  # of a quantised result, so that the largest sum fits in 8 bits


def extremes(dtype, rows, columns):
    """Rows that are all the type's highest, all its lowest, and mixtures of the two."""
    ends = np.array([np.iinfo(dtype).max, np.iinfo(dtype).min], dtype)
    values = np.random.default_rng(rows).choice(ends, (rows, columns))
    values[:2] = ends[:, None]
    return values


@dataclass
class Case:
    """The product of `a` and `b`, where `a` is fed, and `b` is fed or constant."""

    a_type: type
    b_type: type
    b_is_fed: bool = False
    nodes: list = field(default_factory=list)
    constants: dict = field(default_factory=dict)
    feeds: dict = field(default_factory=dict)
    functions: list = field(default_factory=list)

    def __post_init__(self):
        self.a, self.b = extremes(self.a_type, ROWS, DEPTH), extremes(self.b_type, WIDTH, DEPTH).T
        self.sums = self.a.astype(np.int64) @ self.b.astype(np.int64)
        self.one = self.constant(np.float32(1))
        self.a_zero, self.b_zero = self.constant(self.a_type(0)), self.constant(self.b_type(0))

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = np.array(value, order="C")
        return name

    def fed(self, value):
        self.feeds[name := f"x{len(self.feeds)}"] = np.array(value, order="C")
        return name

    def weight(self, value):
        return self.fed(value) if self.b_is_fed else self.constant(value)

    def node(self, op, *inputs, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def images(self):
        return self.a[:, :, None, None], self.b.T[:, :, None, None]

    def result_grid(self):
        middle = self.a_type(128 if self.a_type is np.uint8 else 0)
        return self.constant(np.float32(STEP)), self.constant(middle)

    def on_grid(self, sums):
        return np.clip(np.rint(sums / STEP), -128, 127).astype(np.float32) * STEP

    def dequantised(self, value, zero):
        return self.node("DequantizeLinear", value, self.one, zero)

    def rounded(self, value, zero):
        return self.dequantised(self.node("QuantizeLinear", value, self.one, zero), zero)

    def model(self, expected):
        def port(name, array):
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            return helper.make_tensor_value_info(name, kind, array.shape)

        graph = helper.make_graph(
            [*self.nodes, helper.make_node("Identity", self.nodes[-1].output[:1], ["y"])],
            "product",
            [port(*item) for item in self.feeds.items()],
            [port("y", expected)],
            [numpy_helper.from_array(array, name) for name, array in self.constants.items()],
        )
        opsets = [helper.make_opsetid(*o) for o in (("", 17), (CONTRIB, 1), ("local", 1))]
        return helper.make_model(
            graph, opset_imports=opsets, functions=self.functions, ir_version=9
        )


def matmul_integer(c):
    c.node("MatMulInteger", c.fed(c.a), c.weight(c.b))
    return c.sums.astype(np.int32)


def matmul_integer_with_zero_points(c):
    zeros = np.arange(WIDTH).astype(c.b_type)
    operands = c.fed(c.a), c.node("Transpose", c.weight(c.b.T))
    c.node("MatMulInteger", *operands, c.constant(c.a_type(3)), c.weight(zeros))
    return (c.a.astype(np.int32) - 3) @ (c.b.astype(np.int32) - zeros)


def after_a_contrib_operator(c):
    floats = c.weight(c.b.astype(np.float32))
    b = c.node("QuantizeLinear", floats, c.one, c.b_zero, domain=CONTRIB)
    c.node("MatMulInteger", c.fed(c.a), c.node("Transpose", c.node("Transpose", b)))
    return c.sums.astype(np.int32)


def in_a_branch(c):
    a, b = c.fed(c.a), c.weight(c.b)

    def branch(name):
        result = helper.make_tensor_value_info(name, onnx.TensorProto.INT32, None)
        product = helper.make_node("MatMulInteger", [a, b], [name])
        return helper.make_graph([product], name, [], [result])

    c.node("If", c.fed(True), then_branch=branch("then"), else_branch=branch("else"))
    return c.sums.astype(np.int32)


def in_a_function_of_another_opset(c):
    body = [helper.make_node("MatMulInteger", ["p", "q"], ["r"])]
    opsets = [helper.make_opsetid("", 16)]
    c.functions.append(helper.make_function("local", "Product", ["p", "q"], ["r"], body, opsets))
    c.node("Product", c.fed(c.a), c.weight(c.b), domain="local")
    return c.sums.astype(np.int32)


def conv_integer(c):
    image, kernel = c.images()
    c.node("ConvInteger", c.fed(image), c.weight(kernel))
    return c.sums.astype(np.int32)[:, :, None, None]


def _linear_operator(c, op, a, b, *bias, **attributes):
    grid = c.result_grid()
    operands = c.fed(a), c.one, c.a_zero, c.weight(b), c.one, c.b_zero
    c.node("DequantizeLinear", c.node(op, *operands, *bias, *grid, **attributes), *grid)
    return c.on_grid(c.sums)


def qlinear_matmul(c):
    return _linear_operator(c, "QLinearMatMul", c.a, c.b)


def qgemm(c):
    return _linear_operator(c, "QGemm", c.a, c.b, "", domain=CONTRIB)


def qlinear_conv(c):
    return _linear_operator(c, "QLinearConv", *c.images())[:, :, None, None]


def matmul_integer_to_float(c):
    c.node("MatMulIntegerToFloat", c.fed(c.a), c.weight(c.b), c.one, c.one, domain=CONTRIB)
    return c.sums.astype(np.float32)


def dynamic_quantize_matmul(c):
    a = c.fed(c.a.astype(np.float32))
    c.node("DynamicQuantizeMatMul", a, c.weight(c.b), c.one, domain=CONTRIB)
    return c.sums.astype(np.float32)


def qattention(c):
    """A lone token attends to itself, so the result is its value."""
    weights, bias = c.weight(np.tile(c.b, 3)), c.constant(np.zeros(3 * WIDTH, np.float32))
    operands = c.fed(c.a[:, None]), weights, bias, c.one, c.one
    c.node("QAttention", *operands, num_heads=2, domain=CONTRIB)
    return c.sums.astype(np.float32)[:, None]


def dynamic_quantize_lstm(c):
    """One step, with equal gates. The recurrent weights take half of each sum."""
    scale = np.float32(2.0**-22)
    x, hidden = c.a.astype(np.float32), c.a[None, :, :WIDTH].astype(np.float32)
    w, r = (c.weight(np.tile(b, 4)[None]) for b in (c.b, c.b[:WIDTH]))
    grid = c.constant([scale]), c.constant(np.zeros(1, c.b_type))
    operands = c.fed(x[None]), w, r, "", "", c.fed(hidden), "", "", *grid, *grid
    c.node("DynamicQuantizeLSTM", *operands, hidden_size=WIDTH, domain=CONTRIB)
    gate = (c.sums + hidden[0] @ c.b[:WIDTH]) * scale
    sigmoid = 1 / (1 + np.exp(-gate))
    return (sigmoid * np.tanh(sigmoid * np.tanh(gate))).astype(np.float32)[None, None]


def matmul_nbits(c, block=16):
    """Rows of +-127 lose nothing when they are rounded to int8."""
    a, b = np.where(c.a > 0, 127, -127), (c.b.astype(int) - np.iinfo(c.b_type).min)
    scales = c.constant(np.ones((WIDTH, DEPTH // block), np.float32))
    weights = c.weight(b.T.astype(np.uint8).reshape(WIDTH, -1, block))
    sizes = {"K": DEPTH, "N": WIDTH, "bits": 8, "block_size": block, "accuracy_level": 4}
    c.node("MatMulNBits", c.fed(a.astype(np.float32)), weights, scales, domain=CONTRIB, **sizes)
    return (a @ (b - 128)).astype(np.float32)


def _between_pairs(c, op, a, b):
    grid = c.result_grid()
    product = c.node(op, c.rounded(c.fed(a.astype(np.float32)), c.a_zero), b)
    c.node("DequantizeLinear", c.node("QuantizeLinear", product, *grid), *grid)
    return c.on_grid(c.sums)


def matmul_between_pairs(c):
    return _between_pairs(c, "MatMul", c.a, c.dequantised(c.weight(c.b), c.b_zero))


def gemm_of_rounded_floats(c):
    return _between_pairs(c, "Gemm", c.a, c.rounded(c.weight(c.b.astype(np.float32)), c.b_zero))


def conv_between_pairs(c):
    image, kernel = c.images()
    kernel = c.dequantised(c.weight(kernel), c.b_zero)
    return _between_pairs(c, "Conv", image, kernel)[:, :, None, None]


def conv_by_float_weights_between_pairs(c):
    image, kernel = c.images()
    kernel = c.weight(kernel.astype(np.float32))
    return _between_pairs(c, "Conv", image, kernel)[:, :, None, None]


def matmul_by_column_with_no_zero_point(c):
    b = c.node("DequantizeLinear", c.weight(c.b), c.weight(np.ones(WIDTH, np.float32)), axis=1)
    c.node("MatMul", c.rounded(c.fed(c.a.astype(np.float32)), c.a_zero), b)
    return c.sums.astype(np.float32)


def matmul_of_floats_by_dequantised_weights(c):
    a = c.a.astype(np.float32) + np.arange(DEPTH, dtype=np.float32) % 4 / 2
    scales, zeros = c.constant(np.ones(WIDTH, np.float32)), c.constant(np.zeros(WIDTH, c.b_type))
    c.node("MatMul", c.fed(a), c.node("DequantizeLinear", c.weight(c.b), scales, zeros, axis=1))
    return (a.astype(float) @ c.b).astype(np.float32)


FORMS: list[Callable] = [
    matmul_integer,
    matmul_integer_with_zero_points,
    after_a_contrib_operator,
    in_a_branch,
    in_a_function_of_another_opset,
    conv_integer,
    qlinear_matmul,
    qgemm,
    qlinear_conv,
    matmul_integer_to_float,
    dynamic_quantize_matmul,
    qattention,
    dynamic_quantize_lstm,
    matmul_nbits,
    matmul_between_pairs,
    gemm_of_rounded_floats,
    conv_between_pairs,
    conv_by_float_weights_between_pairs,
    matmul_by_column_with_no_zero_point,
    matmul_of_floats_by_dequantised_weights,
]
