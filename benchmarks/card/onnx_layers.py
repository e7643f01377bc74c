"""Writes a network as an ONNX graph, spelled as PyTorch's exporters spell it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.tape import Tape

from benchmarks.card.networks import Heads, Layers, Network, Tensor
from fuseline_kernels.tensors import Array

OUTPUT = "out"


def save(network: Network, dtype: type, path: Path) -> Path:
    """With every float in `dtype`. The batch may vary, and so may the length of a text."""
    inputs = {}
    for name, example in network.inputs(1, dtype).items():
        shape = ("batch", "seq") if example.ndim == 2 else ("batch", *example.shape[1:])
        inputs[name] = ir.val(name, ir.DataType.from_numpy(example.dtype), shape)
    layers = _OnnxLayers(dtype)
    out = network.forward(layers, **inputs)
    out.name, out.type = OUTPUT, ir.TensorType(layers.element)
    graph = ir.Graph(
        list(inputs.values()),
        [out],
        nodes=layers.tape.nodes,
        initializers=layers.tape.initializers,
        opset_imports={"": 18},
        name="network",
    )
    ir.save(ir.Model(graph, ir_version=10), path, external_data=f"{path.name}.data")
    return path


class _OnnxLayers(Layers):
    def __init__(self, dtype: type) -> None:
        super().__init__()
        self.tape, self._dtype = Tape(), dtype
        self.element = ir.DataType.from_numpy(np.dtype(dtype))

    def op(self, op_type: str, *operands: Any, **attributes: Any) -> ir.Value:
        """Operands that are numbers or arrays become initializers."""
        inputs = [x if isinstance(x, ir.Value) else self._initializer(x) for x in operands]
        return self.tape.op(op_type, inputs, attributes)

    def _initializer(self, value: Any) -> ir.Value:
        array = np.asarray(value)
        array = array.astype(self._dtype, order="C") if array.dtype.kind == "f" else array
        return self.tape.initializer(ir.tensor(array), f"constant{len(self.tape.initializers)}")

    def _positions(self, ids: Tensor) -> Tensor:
        return self.op("Range", 0, self.op("Gather", self.op("Shape", ids), 1), 1)

    def _hiding(self, seen: Tensor) -> Tensor:
        return self.op("Where", seen, 0.0, float(np.finfo(self._dtype).min))

    def constant(self, make: Callable[[], Array]) -> Tensor:
        return make()

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        product = self.op("MatMul", x, weight.T)
        return product if bias is None else self.op("Add", product, bias)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self.op("Add", a, b)

    def relu(self, x: Tensor) -> Tensor:
        return self.op("Relu", x)

    def gelu(self, x: Tensor) -> Tensor:
        op = self.op
        return op("Mul", op("Mul", x, op("Add", op("Erf", op("Div", x, 2**0.5)), 1.0)), 0.5)

    def silu_gate(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)

    def layer_norm(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return self.op("LayerNormalization", x, scale, shift)

    def rms_norm(self, x: Tensor, scale: Tensor) -> Tensor:
        op = self.op
        root = op("Sqrt", op("Add", op("ReduceMean", op("Pow", x, 2.0), [-1]), 1e-5))
        return op("Mul", scale, op("Mul", x, op("Div", 1.0, root)))

    def look_up(self, table: Tensor, ids: Tensor) -> Tensor:
        return self.op("Gather", table, ids)

    def by_position(self, table: Tensor, ids: Tensor) -> Tensor:
        return self.op("Gather", table, self.op("Unsqueeze", self._positions(ids), [0]))

    def split_heads(self, x: Tensor, count: int, size: int) -> Tensor:
        return self.op("Transpose", self.op("Reshape", x, [0, 0, count, size]), perm=(0, 2, 1, 3))

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, size: int) -> Tensor:
        op = self.op
        low, high = (op("Slice", x, [n], [n + size // 2], [3]) for n in (0, size // 2))
        turned = op("Concat", op("Neg", high), low, axis=-1)
        cos, sin = (op("Unsqueeze", table, [1]) for table in (cos, sin))
        return op("Add", op("Mul", x, cos), op("Mul", turned, sin))

    def key_padding(self, mask: Tensor) -> Tensor:
        seen = self.op("Cast", mask, to=ir.DataType.BOOL)
        return self._hiding(self.op("Unsqueeze", seen, [1, 2]))

    def causality(self, ids: Tensor) -> Tensor:
        places = self._positions(ids)
        keys, queries = (self.op("Unsqueeze", places, [axis]) for axis in (0, 1))
        return self._hiding(self.op("LessOrEqual", keys, queries))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, heads: Heads, mask: Tensor | None) -> Tensor:
        op = self.op
        if heads.group > 1:
            repeated = (
                op("Expand", op("Unsqueeze", x, [2]), [1, 1, heads.group, 1, 1]) for x in (k, v)
            )
            k, v = (op("Reshape", x, [0, heads.count, -1, heads.size]) for x in repeated)
        scores = op("Div", op("MatMul", q, op("Transpose", k, perm=(0, 1, 3, 2))), heads.size**0.5)
        shares = op("Softmax", scores if mask is None else op("Add", scores, mask), axis=-1)
        mixed = op("Transpose", op("MatMul", shares, v), perm=(0, 2, 1, 3))
        return op("Reshape", mixed, [0, 0, heads.count * heads.size])

    def mean_of_tokens(self, x: Tensor, mask: Tensor) -> Tensor:
        op = self.op
        real = op("Cast", op("Unsqueeze", mask, [-1]), to=self.element)
        total, count = (op("ReduceSum", y, [1], keepdims=0) for y in (op("Mul", x, real), real))
        return op("Div", total, count)

    def behind_token(self, token: Tensor, patches: Tensor, width: int) -> Tensor:
        op = self.op
        tokens = op("Transpose", op("Reshape", patches, [0, width, -1]), perm=(0, 2, 1))
        each = op("Concat", op("Shape", tokens, end=1), [1, 1], axis=0)
        return op("Concat", op("Expand", token, each), tokens, axis=1)

    def first_token(self, x: Tensor) -> Tensor:
        return self.op("Gather", x, 0, axis=1)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor, stride: int, pad: int) -> Tensor:
        return self.op("Conv", x, weight, bias, strides=[stride] * 2, pads=[pad] * 4)

    def max_pool(self, x: Tensor) -> Tensor:
        return self.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def mean_of_pixels(self, x: Tensor) -> Tensor:
        return self.op("Flatten", self.op("GlobalAveragePool", x))
