"""Converts tensors between the model's form and those that kernels declare for their edges."""

import onnx_ir as ir

from fuseline_kernels.tensors import DType, Tensor
from fuseline_planner.lowering.writer import Writer, describe

Format = tuple[DType, bool]  # the type, and whether channels are last


def format_of(tensor: Tensor) -> Format:
    return tensor.dtype, tensor.channels_last


class Formats:
    """Remembers each form in which a tensor exists, so that like kernels need no conversion."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._forms: dict[object, dict[Format, ir.Value]] = {}

    def add(self, key: object, form: Format, value: ir.Value) -> None:
        self._forms.setdefault(key, {})[form] = value

    def has(self, key: object) -> bool:
        return key in self._forms

    def first(self, key: object) -> tuple[Format, ir.Value]:
        return next(iter(self._forms[key].items()))

    def get(self, key: object, tensor: Tensor, name: str | None = None) -> ir.Value:
        forms, wanted = self._forms[key], format_of(tensor)
        if wanted not in forms:
            (dtype, channels_last), value = self.first(key)
            if channels_last != tensor.channels_last:
                order = [0, 2, 3, 1] if tensor.channels_last else [0, 3, 1, 2]
                value = self._writer.apply("Transpose", value, perm=order)
            if dtype != tensor.dtype:
                to = int(ir.DataType.from_numpy(tensor.dtype))
                value = self._writer.apply("Cast", value, to=to)
            value.name = name or value.name
            forms[wanted] = describe(value, tensor)
        elif name:
            forms[wanted].name = name
        return forms[wanted]
