"""The hash of what a model computes and of the policy, apart from names and weights."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from fuseline_planner.contract.options import Options
from fuseline_planner.rewriting.quantised.roles import is_part_of_weight

_FORMAT = 1
# Their float operands are not weights: they decide the result's shape.
_SIZED_BY_FLOATS = frozenset({"Resize", "Upsample", "OneHot"})
_NAME = re.compile(r"[^\W\d]\w*+(?!\()")  # in an axis such as `past + seq`; not a function's


def graph_hash(model: ir.Model, options: Options) -> str:
    """The model must be as `load_model` leaves it, with its nodes in canonical order."""
    hasher = hashlib.sha256(f"{_FORMAT} {options.canonical()}".encode())
    for record in _Canon().model(model):
        hasher.update(repr(record).encode())
    return hasher.hexdigest()


class _Canon:
    """Describes a model with each value and each symbol numbered by its first appearance."""

    def __init__(self) -> None:
        self._values: dict[ir.Value, int] = {}
        self._symbols: dict[str, int] = {}
        self._constants: dict[ir.Value, object] = {}

    def model(self, model: ir.Model) -> Iterator[object]:
        domains = {node.domain for node in model.graph.all_nodes()}
        yield sorted(entry for entry in model.opset_imports.items() if entry[0] in domains)
        yield from self._graph(model.graph)
        for identifier, function in sorted(model.functions.items()):
            yield identifier, sorted(function.opset_imports.items())
            yield [self._attribute(item) for _, item in sorted(function.attributes.items())]
            yield from self._graph(function.graph)

    def _graph(self, graph: ir.Graph) -> Iterator[object]:
        yield [(self._number(v), self._port(v), v.is_initializer()) for v in graph.inputs]
        for node in graph:
            yield (
                (node.domain, node.op_type, node.overload),
                [self._operand(value) for value in node.inputs],
                [self._attribute(item) for _, item in sorted(node.attributes.items())],
                [self._number(value) if value.name else None for value in node.outputs],
            )
        yield [(self._operand(value), self._port(value)) for value in graph.outputs]

    def _number(self, value: ir.Value) -> int:
        return self._values.setdefault(value, len(self._values))

    def _port(self, value: ir.Value) -> object:
        def rename(name: re.Match[str]) -> str:
            return f"${self._symbols.setdefault(name[0], len(self._symbols))}"

        if value.shape is None:
            return repr(value.type)
        axes = [d if isinstance(d, int) else _NAME.sub(rename, d.value or "") for d in value.shape]
        return repr(value.type), axes

    def _operand(self, value: ir.Value | None) -> object:
        if value is None:
            return None
        tensor = value.const_value
        if tensor is None or value.is_graph_input():
            return self._number(value)
        if value not in self._constants:
            sizes = any(
                node.op_type in _SIZED_BY_FLOATS and index > 0 for node, index in value.uses()
            )
            has_floats = tensor.dtype.is_floating_point() and tensor.size > 1 and not sizes
            if has_floats or is_part_of_weight(value):
                self._constants[value] = (self._number(value), tensor.dtype, tensor.shape.numpy())
            else:
                self._constants[value] = _by_value(tensor)
        return self._constants[value]

    def _attribute(self, attribute: ir.Attr) -> object:
        def describe(item: Any) -> object:
            if isinstance(item, ir.Graph):
                return list(self._graph(item))
            if isinstance(item, list | tuple):
                return list(map(describe, item))
            return _by_value(item) if hasattr(item, "tobytes") else item

        return attribute.name, attribute.type, attribute.ref_attr_name, describe(attribute.value)


def _by_value(tensor: ir.TensorProtocol) -> object:
    data = repr(tensor.numpy().tolist()).encode() if tensor.dtype.is_string() else tensor.tobytes()
    return tensor.dtype, tensor.shape.numpy(), hashlib.sha256(data).hexdigest()
