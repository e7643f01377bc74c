"""Writes small ONNX models as Python expressions: `net.Relu(x @ net.weight(8, 4) + 1.0)`."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

LOWEST = float(np.finfo(np.float32).min)
END = 2**63 - 1


def _binary(op_type, mirrored=False):
    def apply(self, other):
        return getattr(self.net, op_type)(*((other, self) if mirrored else (self, other)))

    return apply


class Tensor:
    def __init__(self, net, name):
        self.net, self.name = net, name

    __add__, __radd__ = _binary("Add"), _binary("Add", True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", True)
    __pow__, __matmul__ = _binary("Pow"), _binary("MatMul")

    def __neg__(self):
        return self.net.Neg(self)

    def reshape(self, *extents):
        if all(isinstance(extent, int) for extent in extents):
            return self.net.Reshape(self, np.array(extents, np.int64))
        parts = [[extent] if isinstance(extent, int) else extent for extent in extents]
        return self.net.Reshape(self, self.net.Concat(*parts, axis=0))

    def transpose(self, *order):
        return self.net.Transpose(self, perm=order)

    def extent(self, axis):
        return self.net.Gather(self.net.Shape(self), [axis])

    def cut(self, axis, start, end=END, step=1):
        bounds = ([bound] if isinstance(bound, int) else bound for bound in (start, end))
        return self.net.Slice(self, *bounds, [axis], [step])

    def unsqueeze(self, *axes):
        return self._with_axes("Unsqueeze", 13, axes)

    def mean(self, *axes, **attributes):
        return self._with_axes("ReduceMean", 18, axes, **attributes)

    def sum(self, *axes, **attributes):
        return self._with_axes("ReduceSum", 13, axes, **attributes)

    def cast(self, dtype):
        return self.net.Cast(self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def _with_axes(self, op_type, input_since, axes, **attributes):
        apply = getattr(self.net, op_type)
        if self.net.opset >= input_since:
            return apply(self, list(axes), **attributes)
        return apply(self, axes=axes, **attributes)


class Net:
    """Any capitalised attribute is an operator. Plain numbers and lists become constants."""

    def __init__(self, opset=20, seed=0):
        self.opset, self.rng = opset, np.random.default_rng(seed)
        self.nodes, self.inputs, self.initializers = [], [], []

    def input(self, name, *shape, dtype=np.float32):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return Tensor(self, name)

    def constant(self, value, name=None):
        array = np.asarray(value)
        name = name or f"c{len(self.initializers)}"
        array = (
            array.astype(np.float32)
            if not hasattr(value, "dtype") and array.dtype == float
            else array
        )
        self.initializers.append(numpy_helper.from_array(array, name))
        return Tensor(self, name)

    def weight(self, *shape, name=None):
        spread = 1 / math.sqrt(shape[-2]) if len(shape) > 1 else 1
        return self.constant(self.rng.normal(0, spread, shape).astype(np.float32), name)

    def __getattr__(self, op_type):
        def apply(*operands, outputs=1, **attributes):
            inputs = [
                "" if x is None else (x if isinstance(x, Tensor) else self.constant(x)).name
                for x in operands
            ]
            name = f"{op_type}{len(self.nodes)}"
            names = [f"{name}.{i}" for i in range(outputs)]
            self.nodes.append(helper.make_node(op_type, inputs, names, name, **attributes))
            results = [Tensor(self, name) for name in names]
            return results[0] if outputs == 1 else results

        return apply

    def model(self, *outputs):
        ports = [onnx.ValueInfoProto(name=output.name) for output in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, ports, self.initializers)
        domains = sorted({node.domain for node in self.nodes} - {""})
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(d, 1) for d in domains),
        ]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        inferred = onnx.shape_inference.infer_shapes(model).graph.output
        for port, typed in zip(model.graph.output, inferred, strict=True):
            port.type.tensor_type.elem_type = typed.type.tensor_type.elem_type or 1
        return model

    # Layers, as the older exporters spell them

    def linear(self, x, depth, width, bias=True):
        product = x @ self.weight(depth, width)
        return product + self.weight(width) if bias else product

    def gelu(self, x, root_two=2**0.5):
        return x * (self.Erf(x / root_two) + 1.0) * 0.5

    def gelu_tanh(self, x, cubic=0.044715):
        return 0.5 * x * (1.0 + self.Tanh(math.sqrt(2 / math.pi) * (x + cubic * x**3.0)))

    def silu(self, x):
        return x * self.Sigmoid(x)

    def layer_norm(self, x, width, axis=-1, exponent=2.0):
        centred = x - x.mean(axis)
        deviation = self.Sqrt((centred**exponent).mean(axis) + 1e-5)
        return centred / deviation * self.weight(width) + self.weight(width)

    def rms_norm(self, x, width):
        return self.weight(width) * (x * (1.0 / self.Sqrt((x**2.0).mean(-1) + 1e-6)))

    def positions(self, length, start=0):
        first, count = (self.Identity(n).reshape() for n in (start, length))
        return self.Range(first, first + count, 1)
