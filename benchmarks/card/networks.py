"""Whole models with random weights, written as ONNX graphs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.tape import Tape

HEAD = 64


class Network:
    """A graph from `x` to one output of the same shape, with every float in `dtype`."""

    def __init__(self, dtype: type, width: int) -> None:
        self.dtype, self.width = dtype, width
        self._tape, self._random = Tape(), np.random.default_rng(0)

    def op(self, op_type: str, *operands: Any, **attributes: Any) -> ir.Value:
        """Operands that are numbers or arrays become constants."""
        inputs = [x if isinstance(x, ir.Value) else self._constant(x) for x in operands]
        return self._tape.op(op_type, inputs, attributes)

    def _constant(self, value: Any) -> ir.Value:
        array = np.asarray(value)
        tensor = ir.tensor(array.astype(self.dtype) if array.dtype.kind == "f" else array)
        return self._tape.initializer(tensor, f"constant{len(self._tape.initializers)}")

    def weight(self, *shape: int, spread: float = 1, mean: float = 0) -> Any:
        return self._random.normal(mean, spread, shape)

    def linear(self, x: ir.Value, depth: int, width: int, bias: bool) -> ir.Value:
        product = self.op("MatMul", x, self.weight(depth, width, spread=depth**-0.5))
        return self.op("Add", product, self.weight(width)) if bias else product

    def attention(self, x: ir.Value, mask: ir.Value | None, bias: bool) -> ir.Value:
        op, width = self.op, self.width

        def heads(*order: int) -> ir.Value:
            split = op("Reshape", self.linear(x, width, width, bias), [0, 0, width // HEAD, HEAD])
            return op("Transpose", split, perm=order)

        scores = op("Div", op("MatMul", heads(0, 2, 1, 3), heads(0, 2, 3, 1)), HEAD**0.5)
        shares = op("Softmax", scores if mask is None else op("Add", scores, mask), axis=-1)
        mixed = op("Transpose", op("MatMul", shares, heads(0, 2, 1, 3)), perm=(0, 2, 1, 3))
        return self.linear(op("Reshape", mixed, [0, 0, width]), width, width, bias)

    def model(self, write: "Architecture", layers: int, shape: tuple[int | str, ...]) -> ir.Model:
        x = ir.val("x", ir.DataType.from_numpy(np.dtype(self.dtype)), shape)
        y = write(self, x, layers)
        y.type, y.shape = x.type, x.shape
        nodes, constants = self._tape.nodes, self._tape.initializers
        graph = ir.Graph(
            [x], [y], nodes=nodes, initializers=constants, opset_imports={"": 18}, name="network"
        )
        return ir.Model(graph, ir_version=10)


Architecture = Callable[[Network, ir.Value, int], ir.Value]


def encoder(net: Network, x: ir.Value, layers: int) -> ir.Value:
    """BERT's layers."""
    op, width = net.op, net.width

    def add_and_norm(x: ir.Value, update: ir.Value) -> ir.Value:
        scale, shift = (net.weight(width, spread=0.1, mean=mean) for mean in (1, 0))
        return op("LayerNormalization", op("Add", x, update), scale, shift)

    for _ in range(layers):
        x = add_and_norm(x, net.attention(x, None, bias=True))
        wide = net.linear(x, width, 4 * width, bias=True)
        gelu = op("Mul", op("Mul", wide, op("Add", op("Erf", op("Div", wide, 2**0.5)), 1.0)), 0.5)
        x = add_and_norm(x, net.linear(gelu, 4 * width, width, bias=True))
    return x


def decoder(net: Network, x: ir.Value, layers: int) -> ir.Value:
    """Llama's layers, without rotary embedding."""
    op, width, hidden = net.op, net.width, 3 * net.width

    def norm(x: ir.Value) -> ir.Value:
        root = op("Sqrt", op("Add", op("ReduceMean", op("Pow", x, 2.0), [-1]), 1e-6))
        return op("Mul", net.weight(width), op("Mul", x, op("Div", 1.0, root)))

    places = op("Range", 0, op("Gather", op("Shape", x), 1), 1)
    seen = op("LessOrEqual", op("Unsqueeze", places, [0]), op("Unsqueeze", places, [1]))
    mask = op("Where", seen, 0.0, -np.inf)
    for _ in range(layers):
        x = op("Add", x, net.attention(norm(x), mask, bias=False))
        normed = norm(x)
        gate, up = (net.linear(normed, width, hidden, bias=False) for _ in range(2))
        gated = op("Mul", op("Mul", gate, op("Sigmoid", gate)), up)
        x = op("Add", x, net.linear(gated, hidden, width, bias=False))
    return x


def residual_convolutions(net: Network, x: ir.Value, layers: int) -> ir.Value:
    """ResNet's basic blocks."""
    op, width = net.op, net.width

    def convolve(x: ir.Value) -> ir.Value:
        weight = net.weight(width, width, 3, 3, spread=(9 * width) ** -0.5)
        return op("Conv", x, weight, net.weight(width), pads=[1] * 4)

    for _ in range(layers):
        x = op("Relu", op("Add", x, convolve(op("Relu", convolve(x)))))
    return x
