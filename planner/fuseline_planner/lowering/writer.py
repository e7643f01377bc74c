"""Collects the nodes and constants of a new graph, under names that the source does not use."""

from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from fuseline_kernels.tensors import Array, Tensor


def declared_shape(tensor: Tensor) -> ir.Shape:
    return ir.Shape([n if isinstance(n, int) else str(n) for n in tensor.shape])


def describe(value: ir.Value, tensor: Tensor) -> ir.Value:
    value.type = ir.TensorType(ir.DataType.from_numpy(tensor.dtype))
    value.shape = declared_shape(tensor)
    return value


class Writer:
    def __init__(self, taken: Container[str], prefix: str = "fuseline_") -> None:
        self.nodes: list[ir.Node] = []
        self.initializers: list[ir.Value] = []
        self._names = (name for n in count() if (name := f"{prefix}{n}") not in taken)

    def name(self) -> str:
        return next(self._names)

    def constant(self, tensor: Array | ir.TensorProtocol, name: str | None = None) -> ir.Value:
        held = ir.tensor(np.array(tensor)) if isinstance(tensor, np.ndarray) else tensor
        value = ir.Value(
            name=name or self.name(),
            type=ir.TensorType(held.dtype),
            shape=ir.Shape(held.shape.numpy()),
            const_value=held,
        )
        self.initializers.append(value)
        return value

    def node(
        self,
        op_type: str,
        inputs: Iterable[ir.Value | None],
        outputs: Sequence[ir.Value],
        attributes: Mapping[str, Any],
        domain: str = "",
        label: str = "",
    ) -> None:
        """A label ends the node's name, which is all that ORT's profiles and errors show of it."""
        attributes = {
            k: ir.tensor(v) if isinstance(v, np.ndarray) else v for k, v in attributes.items()
        }
        name = f"{self.name()}/{label}" if label else self.name()
        self.nodes.append(
            ir.node(op_type, [*inputs], attributes, domain=domain, outputs=outputs, name=name)
        )

    def apply(
        self, op_type: str, *inputs: ir.Value, name: str | None = None, **attributes: Any
    ) -> ir.Value:
        result = ir.Value(name=name or self.name())
        self.node(op_type, inputs, [result], attributes)
        return result
