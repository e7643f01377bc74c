"""One fused node during its expansion: its inputs, and the nodes that replace it."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import onnx_ir as ir

from fuseline_kernels.tensors import Array, Tensor
from fuseline_planner.rewriting.names import Names
from fuseline_planner.rewriting.opsets import takes_axes_as_input

# An int or a list becomes an int64 constant, and a float one of the node's own type.
Operand: TypeAlias = ir.Value | Array | int | float | list[int]
Results: TypeAlias = Mapping[int, ir.Value]  # by their place among the fused node's outputs
# Earlier results, by operator and operands, so that layers share positions, masks and tables.
Computed: TypeAlias = dict[Hashable, list[ir.Value]]

_MOST_SHARED = 16  # elements of a constant
_OFF = (0, -1, "", "NONE")  # the values with which these operators turn a feature off


class NotExpandable(Exception):
    """The message says what the node has that we can't spell. It is reported as a near miss."""


class FusedNode:
    """It notes each input and attribute that is read, so that none can be overlooked."""

    def __init__(
        self,
        node: ir.Node,
        inputs: str,
        tensors: Sequence[Tensor | None],
        names: Names,
        earlier: Computed,
    ) -> None:
        assert node.graph is not None
        self._node, self._names, self._opset = node, names, node.graph.opset_imports.get("", 0)
        labels = inputs.split()
        labels += [f"input {place}" for place in range(len(labels), len(node.inputs))]
        given = [*zip(labels, node.inputs, tensors, strict=False)]
        self._inputs = {label: value for label, value, _ in given if value is not None}
        self._tensors = {label: tensor for label, _, tensor in given}
        self._read: set[str] = set()
        self._float = next((t.dtype for t in tensors if t and "float" in t.dtype.name), None)
        self._shapes = {value: tensor.shape for _, value, tensor in given if tensor}
        self._computed = ChainMap({}, earlier)
        self.nodes: list[ir.Node] = []
        self.constants: list[ir.Value] = []

    # What it is given

    def __getitem__(self, name: str) -> ir.Value:
        if (value := self.optional(name)) is None:
            raise NotExpandable(f"it has no {name}")
        return value

    def optional(self, name: str) -> ir.Value | None:
        self._read.add(name)
        return self._inputs.get(name)

    def has(self, name: str) -> bool:
        return name in self._inputs

    def tensor(self, name: str) -> Tensor:
        if (tensor := self._tensors.get(name)) is None:
            raise NotExpandable(f"the shape of its {name} is unknown")
        return tensor

    def rank(self, name: str) -> int:
        return len(self.tensor(name).shape)

    def width(self, name: str) -> int:
        """The extent of an input's last axis."""
        match self.tensor(name).shape:
            case (*_, int(width)):
                return width
        raise NotExpandable(f"the last axis of its {name} is not of a fixed size")

    def attribute(self, name: str, default: Any = 0) -> Any:
        self._read.add(name)
        found = self._node.attributes.get(name)
        return default if found is None else found.value

    def ignore(self, *names: str) -> None:
        """These inputs and attributes have no effect on the results."""
        self._read.update(names)

    def is_used(self, output: int) -> bool:
        values = self._node.outputs[output : output + 1]
        return any(value.uses() or value.is_graph_output() for value in values)

    @property
    def lowest(self) -> float:
        """The lowest finite number of the node's type."""
        return float(ml_dtypes.finfo(self._float_type).min)  # type: ignore[no-untyped-call]

    def require_opset(self, version: int) -> None:
        require(self._opset >= version, f"the model's opset is older than {version}")

    def check_all_read(self, results: Results) -> None:
        features = [n for n, given in self._node.attributes.items() if given.value not in _OFF]
        for name in (*self._inputs, *features):
            require(name in self._read, f"no kernel supports its {name}")
        for place, value in enumerate(self._node.outputs):
            wanted = self.is_used(place) and place not in results
            require(not wanted, f"no kernel gives its output '{value.name}'")

    # What replaces it

    def apply(self, op_type: str, *operands: Operand | None, **attributes: Any) -> ir.Value:
        return self.apply_many(op_type, 1, *operands, **attributes)[0]

    def apply_many(
        self, op_type: str, count: int, *operands: Operand | None, **attributes: Any
    ) -> list[ir.Value]:
        """For an operator with several results."""
        inputs = [
            x if x is None or isinstance(x, ir.Value) else self._constant(x) for x in operands
        ]
        key = op_type, *inputs, repr(attributes)
        if key not in self._computed:
            self._computed[key] = self._add(op_type, count, inputs, attributes)
        return self._computed[key]

    def _add(
        self, op_type: str, count: int, inputs: list[ir.Value | None], attributes: dict[str, Any]
    ) -> list[ir.Value]:
        names = [self._names.new(f"{self._node.name}/{op_type}") for _ in range(count)]
        results = [ir.Value(name=name) for name in names]
        self.nodes.append(ir.node(op_type, inputs, attributes, outputs=results, name=names[0]))
        return results

    def finish(self, results: Results) -> Results:
        """Returns unshared results, which take the fused node's names. Other values are shared."""
        own = {value for node in self.nodes for value in node.outputs}
        results = {
            place: value if value in own else self._add("Identity", 1, [value], {})[0]
            for place, value in results.items()
        }
        made, earlier = self._computed.maps
        named = set(results.values())
        earlier.update((key, values) for key, values in made.items() if named.isdisjoint(values))
        return results

    def discard(self) -> None:
        for node in self.nodes:
            for place in range(len(node.inputs)):
                node.replace_input_with(place, None)

    def plus(self, x: ir.Value, bias: ir.Value | None) -> ir.Value:
        return x if bias is None else self.apply("Add", x, bias)

    def cut(self, x: ir.Value, axis: int, start: int, length: int) -> ir.Value:
        return self.apply("Slice", x, [start], [start + length], [axis])

    def over_axes(self, op_type: str, x: ir.Value, axes: list[int], **attributes: Any) -> ir.Value:
        if not takes_axes_as_input(op_type, self._opset):
            return self.apply(op_type, x, axes=axes, **attributes)
        return self.apply(op_type, x, axes, **attributes)

    def unsqueeze(self, x: ir.Value, *axes: int) -> ir.Value:
        return self.over_axes("Unsqueeze", x, [*axes])

    def as_int64(self, x: ir.Value) -> ir.Value:
        return self.apply("Cast", x, to=int(ir.DataType.INT64))

    def extent(self, x: ir.Value, axis: int) -> ir.Value:
        """The size of an axis, as a scalar. Inputs' axes of one size share it."""
        key = "extent", self._shapes[x][axis] if axis < len(self._shapes.get(x, ())) else (x, axis)
        if key not in self._computed:
            self._computed[key] = [self.apply("Gather", self.apply("Shape", x), axis)]
        return self._computed[key][0]

    def count(self, extent: Operand) -> ir.Value:
        """0, 1, ..., extent - 1."""
        return self.apply("Range", 0, extent, 1)

    @property
    def _float_type(self) -> np.dtype[Any]:
        if self._float is None:
            raise NotExpandable("the type of its input is unknown")
        return self._float

    def _constant(self, operand: Operand) -> ir.Value:
        if not isinstance(operand, np.ndarray):
            operand = np.array(
                operand, self._float_type if isinstance(operand, float) else np.int64
            )
        is_small = operand.size <= _MOST_SHARED
        key = (operand.dtype, operand.shape, operand.tobytes()) if is_small else object()
        if key not in self._computed:
            name, tensor = self._names.new(f"{self._node.name}/constant"), ir.tensor(operand)
            self.constants.append(ir.val(name, tensor.dtype, operand.shape, const_value=tensor))
            self._computed[key] = self.constants[-1:]
        return self._computed[key][0]


@dataclass(frozen=True)
class FusedOperator:
    engine: str  # the one that fuses its expansion
    inputs: str  # their names in ONNX Runtime's schema, in order
    expand: Callable[[FusedNode], Results]
    domain: str = "com.microsoft"


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NotExpandable(reason)
