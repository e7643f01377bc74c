"""Converts tensors between the model's form and those that kernels declare for their edges."""

import onnx_ir as ir

from fuseline_kernels.tensors import DType, Tensor
from fuseline_planner.graph.layout import Layout
from fuseline_planner.lowering.card import Card
from fuseline_planner.lowering.writer import Writer, describe

Format = tuple[DType, bool]  # the type, and whether channels are last


def _format(tensor: Tensor) -> Format:
    return tensor.dtype, tensor.channels_last


def in_order_of(layout: Layout, wanted: Tensor) -> Layout | None:
    """A layout with the model's axes, turned as `wanted` has them.

    With its channels last, a signal is an image of one row.
    """
    if not wanted.channels_last:
        return layout.reshaped(wanted.shape)
    images, height, width, channels = wanted.shape
    planes = layout.reshaped((images, channels, height, width))
    return planes and planes.transposed([0, 2, 3, 1])


class Formats:
    """Remembers each form in which a tensor exists, so that none is converted twice."""

    def __init__(self, writer: Writer, card: Card | None) -> None:
        self._writer, self._card = writer, card
        self._forms: dict[object, dict[Format, tuple[Tensor, ir.Value]]] = {}
        self._named: set[ir.Value] = set()

    def add(self, key: object, tensor: Tensor, value: ir.Value) -> None:
        self._forms.setdefault(key, {})[_format(tensor)] = tensor, value

    def has(self, key: object, tensor: Tensor | None = None) -> bool:
        return key in self._forms and (tensor is None or _format(tensor) in self._forms[key])

    def best(self, key: object, dtype: DType) -> tuple[Tensor, ir.Value]:
        """The form in this type, or else the widest one."""
        forms = self._forms[key]
        return forms[max(forms, key=lambda form: (form[0] == dtype, form[0].itemsize))]

    def get(self, key: object, tensor: Tensor, name: str | None = None) -> ir.Value:
        if not self.has(key, tensor):
            converted = self._converted(*self.best(key, tensor.dtype), tensor)
            self.add(key, tensor, describe(converted, tensor))
        _, value = self._forms[key][_format(tensor)]
        if name:
            if value in self._named:  # it is two of the source's values
                value = describe(self._writer.apply("Identity", value), tensor)
            value.name = name
            self._named.add(value)
        return value

    def _converted(self, held: Tensor, value: ir.Value, wanted: Tensor) -> ir.Value:
        stored = Layout.dense(held.shape)
        layout = in_order_of(
            stored.transposed([0, 3, 1, 2]) if held.channels_last else stored, wanted
        )
        if self._card and layout and (copy := self._card.copy(value, held, layout, wanted)):
            return copy
        if held.channels_last != wanted.channels_last:
            order = [0, 2, 3, 1] if wanted.channels_last else [0, 3, 1, 2]
            value = self._writer.apply("Transpose", value, perm=order)
        if held.dtype != wanted.dtype:
            value = self._writer.apply("Cast", value, to=int(ir.DataType.from_numpy(wanted.dtype)))
        return value
