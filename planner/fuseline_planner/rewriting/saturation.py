"""Keeps ONNX Runtime from multiplying uint8 by int8, which it gets wrong on x86 without VNNI.

There it adds each pair of products in 16 bits, and the sum saturates. Its product of two uint8 is
exact. So the int8 operand and its zero point both gain 128 and become uint8, which means the same.
"""

from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from fuseline_kernels.tensors import Array
from fuseline_planner.loading.normalise import normalise
from fuseline_planner.rewriting.names import Names
from fuseline_planner.runtime.sessions import Session, SessionSettings

_INT8, _UINT8 = ir.DataType.INT8, ir.DataType.UINT8
_SHIFT = 128
_HARMLESS = 64  # twice 255 times this fits in 16 bits; `reduce_range` makes such weights


class _Operand(NamedTuple):
    """Positions among a node's inputs."""

    integers: int
    zero_point: int
    scale: int | None = None
    other: int | None = None  # the other factor, where that may be int8 too, which is exact


_SIGNED_OPERANDS = {
    "MatMulInteger": [_Operand(1, 3, other=0)],
    "ConvInteger": [_Operand(0, 2, other=1)],  # it multiplies the weights by the image
    "QLinearMatMul": [_Operand(3, 5, 4, other=0)],
    "QLinearConv": [_Operand(3, 5, 4, other=0)],
    "QGemm": [_Operand(3, 5, 4, other=0)],
    "MatMulIntegerToFloat": [_Operand(1, 5, 3, other=0)],
    "QAttention": [_Operand(1, 7, 4, other=0)],
    "DynamicQuantizeMatMul": [_Operand(1, 3, 2)],
    "DynamicQuantizeLSTM": [_Operand(1, 9, 8), _Operand(2, 11, 10)],
}
# The optimiser fuses these with the DequantizeLinear before them, even across other nodes.
_FLOAT_PRODUCTS = frozenset({"MatMul", "Gemm", "Conv"})
_DEQUANTISED = {"DequantizeLinear": [_Operand(0, 2, 1)]}
# The optimiser moves a DequantizeLinear across these, or removes them.
_CROSSED = frozenset(
    {"Cast", "Dropout", "Identity", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose"}
    | {"Unsqueeze"}
)


def exact(model: ir.Model, *, on_any_cpu: bool = False) -> ir.Model:
    """A copy whose integer products can't saturate; or the model itself, if its own can't.

    That is on this machine, unless it is to hold `on_any_cpu`.
    """
    if not _suspects(model) or not (on_any_cpu or saturates()):
        return model
    copy = model.clone()
    if copy.functions:  # an operand's type may differ from call to call
        for function in copy.functions.values():  # ONNX Runtime inlines them in the same way
            for domain, version in function.opset_imports.items():
                function.opset_imports[domain] = copy.opset_imports.setdefault(domain, version)
        normalise(copy)
    shifter = _Shifter(copy)
    at_risk = [suspect for suspect in _suspects(copy) if shifter.may_saturate(*suspect)]
    for node, operand in at_risk:
        shifter.shift(node, operand)
    mixed = [node for node in copy.graph.all_nodes() if _has_weights_to_round(node)]
    for node in mixed:
        shifter.keep_in_floats(node)
    return copy if at_risk or mixed else model


@cache
def saturates() -> bool:
    """Whether ONNX Runtime has the fault on this machine."""
    a, b = np.full((4, 64), 255, np.uint8), np.full((64, 16), 127, np.int8)
    operands = [ir.val(name, const_value=ir.tensor(x)) for name, x in (("a", a), ("b", b))]
    product = ir.node("MatMulInteger", operands, outputs=[ir.val("y", ir.DataType.INT32)])
    graph = ir.Graph(
        [], product.outputs, nodes=[product], initializers=operands, opset_imports={"": 13}
    )
    model = ir.to_proto(ir.Model(graph, ir_version=8)).SerializeToString()
    sums = Session(model, SessionSettings(threads=1).literal()).run({})["y"]
    return not np.array_equal(sums, a.astype(int) @ b.astype(int))


def _suspects(model: ir.Model) -> list[tuple[ir.Node, _Operand]]:
    nodes = [*model.graph.all_nodes()]
    nodes += [node for function in model.functions.values() for node in function.all_nodes()]
    may_fuse = any(node.op_type in _FLOAT_PRODUCTS for node in nodes)
    table = _SIGNED_OPERANDS | _DEQUANTISED if may_fuse else _SIGNED_OPERANDS
    return [(node, operand) for node in nodes for operand in table.get(node.op_type, ())]


def _has_weights_to_round(node: ir.Node) -> bool:
    """Whether the optimiser may round its float weights to int8, to go with its quantised input."""
    if node.op_type not in ("Conv", "Gemm"):
        return False
    return _is_dequantised(_input(node, 0)) and not _is_dequantised(_input(node, 1))


def _is_dequantised(value: ir.Value | None) -> bool:
    while value is not None and (node := value.producer()) is not None:
        if node.op_type not in _CROSSED:
            return node.op_type == "DequantizeLinear"
        value = _input(node, 0)
    return False


def _input(node: ir.Node, index: int | None) -> ir.Value | None:
    return node.inputs[index] if index is not None and index < len(node.inputs) else None


def _constant(value: ir.Value | None) -> Array | None:
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.numpy()


class _Shifter:
    """Turns int8 operands into uint8, in place."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._names = model, Names(model)
        self._shifted: dict[ir.Value, ir.Value] = {}

    def may_saturate(self, node: ir.Node, operand: _Operand) -> bool:
        integers = _input(node, operand.integers)
        if not self._is_signed(integers) or self._is_signed(_input(node, operand.other)):
            return False
        known = _constant(integers)
        return (
            known is None or known.min(initial=0) < -_HARMLESS or known.max(initial=0) > _HARMLESS
        )

    def shift(self, node: ir.Node, operand: _Operand) -> None:
        zero_point = self._unsigned_zero_point(node, operand)
        if integers := node.inputs[operand.integers]:
            self._replace(node, operand.integers, self._unsigned(integers))
        node.resize_inputs(max(len(node.inputs), operand.zero_point + 1))
        self._replace(node, operand.zero_point, zero_point)

    def keep_in_floats(self, node: ir.Node) -> None:
        """Insert a one-input Sum, which hides the DequantizeLinear from the optimiser."""
        if x := node.inputs[0]:
            node.replace_input_with(0, self._after(x, "Sum", x).outputs[0])

    def _is_signed(self, value: ir.Value | None) -> bool:
        while value is not None:
            node = value.producer()
            if value.const_value is not None:
                return value.const_value.dtype == _INT8
            if node and node.op_type == "DynamicQuantizeLinear":
                return False
            if node and node.op_type == "QuantizeLinear" and _input(node, 2):
                value = node.inputs[2]
            elif dtype := value.dtype or self._inferred.get(value.name):
                return dtype == _INT8
            else:  # ONNX does not know the operator, or its operands; those in 8 bits keep the type
                value = _input(node, 1 if node.op_type.endswith("Where") else 0) if node else None
        return False

    @cached_property
    def _inferred(self) -> dict[str | None, ir.DataType | None]:
        inferred = passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)
        graphs = inferred(self._model.clone()).model.graphs()
        return {
            value.name: value.dtype
            for graph in graphs
            for value in (*graph.inputs, *(output for node in graph for output in node.outputs))
        }

    def _unsigned(self, value: ir.Value) -> ir.Value:
        if value not in self._shifted:
            self._shifted[value] = self._compute_unsigned(value)
        return self._shifted[value]

    def _compute_unsigned(self, value: ir.Value) -> ir.Value:
        if (known := _constant(value)) is not None:
            shifted = ir.LazyTensor(
                lambda: ir.tensor(np.asarray(known.view(np.uint8) ^ np.uint8(_SHIFT))),
                _UINT8,
                ir.Shape(known.shape),
            )
            return self._initializer(shifted)
        node = value.producer()
        if node and node.op_type == "QuantizeLinear" and (zero_point := _input(node, 2)):
            # It stays next to its DequantizeLinear, so that the optimiser still fuses the pair.
            twin = self._after(
                value, "QuantizeLinear", *node.inputs[:2], self._unsigned(zero_point)
            )
            twin.domain = node.domain
            twin.attributes.update(
                {n: a for n, a in node.attributes.items() if n != "output_dtype"}
            )
            return twin.outputs[0]
        (wide,) = self._after(value, "Cast", value, to=int(ir.DataType.INT32)).outputs
        shift = self._initializer(ir.tensor(np.array(_SHIFT, np.int32)))
        (moved,) = self._after(wide, "Add", wide, shift).outputs
        return self._after(moved, "Cast", moved, to=int(_UINT8)).outputs[0]

    def _unsigned_zero_point(self, node: ir.Node, operand: _Operand) -> ir.Value:
        if zero_point := _input(node, operand.zero_point):
            return self._unsigned(zero_point)
        scale = _input(node, operand.scale)  # a zero point has its scale's shape
        known = _constant(scale)
        if scale is None or known is not None:
            shape = () if known is None else known.shape
            return self._initializer(ir.tensor(np.full(shape, _SHIFT, np.uint8)))
        (sizes,) = self._after(scale, "Shape", scale).outputs
        fill = ir.tensor(np.array([_SHIFT], np.uint8))
        return self._after(sizes, "ConstantOfShape", sizes, value=fill).outputs[0]

    def _initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        name, shape = self._names.new("unsigned"), tensor.shape.numpy()
        value = ir.val(name, tensor.dtype, shape, const_value=tensor)
        self._model.graph.register_initializer(value)
        return value

    def _after(
        self,
        anchor: ir.Value,
        op: str,
        *inputs: ir.Value | None,
        **attributes: int | ir.TensorProtocol,
    ) -> ir.Node:
        """A new node, placed where `anchor` comes to be."""
        name = self._names.new(f"{anchor.name}/exact")
        node = ir.node(op, inputs, attributes, outputs=[ir.Value(name=name)], name=name)
        graph = anchor.graph
        assert graph is not None
        if producer := anchor.producer():
            graph.insert_after(producer, node)
        else:
            graph.insert_before(graph[0], node)
        return node

    def _replace(self, node: ir.Node, index: int, value: ir.Value) -> None:
        old = node.inputs[index]
        node.replace_input_with(index, value)
        _drop_if_unused(old)


def _drop_if_unused(value: ir.Value | None) -> None:
    if value is None or value.uses() or value.is_graph_input() or value.is_graph_output():
        return
    graph, node = value.graph, value.producer()
    if isinstance(graph, ir.Graph) and node is None:
        del graph.initializers[value.name or ""]
    elif graph is not None and node and node.op_type == "QuantizeLinear":
        operands = list(node.inputs)
        graph.remove(node, safe=True)
        for operand in operands:
            _drop_if_unused(operand)
