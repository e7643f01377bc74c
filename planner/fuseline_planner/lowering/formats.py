"""Converts tensors between the model's form and those that kernels declare for their edges."""

import onnx_ir as ir

from fuseline_kernels.tensors import DType, Tensor
from fuseline_planner.graph.layout import Layout
from fuseline_planner.lowering.card import Card
from fuseline_planner.lowering.writer import Writer, describe

Format = tuple[DType, bool]  # the type, and whether channels are last
CHANNELS_LAST = [0, 2, 3, 1]  # as a permutation of the model's axes


def format_of(tensor: Tensor) -> Format:
    return tensor.dtype, tensor.channels_last


class Formats:
    """Remembers each form in which a tensor exists, so that like kernels need no conversion."""

    def __init__(self, writer: Writer, card: Card | None) -> None:
        self._writer, self._card = writer, card
        self._forms: dict[object, dict[Format, ir.Value]] = {}
        self._named: set[ir.Value] = set()

    def add(self, key: object, form: Format, value: ir.Value) -> None:
        self._forms.setdefault(key, {})[form] = value

    def has(self, key: object, tensor: Tensor | None = None) -> bool:
        return key in self._forms and (tensor is None or format_of(tensor) in self._forms[key])

    def best(self, key: object, dtype: DType) -> tuple[Format, ir.Value]:
        """The form in this type, or else the widest one."""
        forms = self._forms[key]
        found = max(forms, key=lambda form: (form[0] == dtype, form[0].itemsize))
        return found, forms[found]

    def get(self, key: object, tensor: Tensor, name: str | None = None) -> ir.Value:
        forms, wanted = self._forms[key], format_of(tensor)
        if wanted not in forms:
            value = self._converted(*self.best(key, tensor.dtype), tensor)
            forms[wanted] = describe(value, tensor)
        if name:
            if forms[wanted] in self._named:  # it is two of the source's values
                forms[wanted] = describe(self._writer.apply("Identity", forms[wanted]), tensor)
            forms[wanted].name = name
            self._named.add(forms[wanted])
        return forms[wanted]

    def _converted(self, form: Format, value: ir.Value, wanted: Tensor) -> ir.Value:
        dtype, channels_last = form
        order = list(range(len(wanted.shape)))
        if channels_last != wanted.channels_last:
            order = CHANNELS_LAST if wanted.channels_last else [0, 3, 1, 2]
        shape = tuple(wanted.shape[order.index(axis)] for axis in range(len(order)))
        layout = Layout.dense(shape).transposed(order)
        if self._card and (copy := self._card.copy(value, Tensor(dtype, shape), layout, wanted)):
            return copy
        if order != sorted(order):
            value = self._writer.apply("Transpose", value, perm=order)
        if dtype != wanted.dtype:
            value = self._writer.apply("Cast", value, to=int(ir.DataType.from_numpy(wanted.dtype)))
        return value
