"""Writes the nodes that pack the real tokens end to end, and that spread them out again."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from fuseline_kernels.extents import Extent, Shape, floor_div, product
from fuseline_kernels.tensors import Tensor
from fuseline_planner.graph.rules.site import known
from fuseline_planner.independence.packing import Form, Packing
from fuseline_planner.lowering.arithmetic import Arithmetic
from fuseline_planner.lowering.writer import Writer, describe
from fuseline_planner.rewriting.opsets import takes_axes_as_input


@dataclass(frozen=True)
class Packer:
    writer: Writer
    arithmetic: Arithmetic
    packing: Packing
    mask: ir.Value
    opset: int

    def pack(self, value: ir.Value, tensor: Tensor, form: Form) -> ir.Value:
        if form.batch is None:
            table = self._reshaped(value, (-1, self.packing.tokens, form.tokens))
            packed = self.writer.apply("Gather", table, self._positions, axis=1)
        else:
            spread, order, flat = self._arrangement(tensor, form.batch, form.tokens)
            if order != sorted(order):
                value = self.writer.apply("Transpose", self._reshaped(value, spread), perm=order)
            packed = self.writer.apply("Gather", self._reshaped(value, flat), self._kept, axis=1)
        tensor = self.packing.packed(tensor)
        shape = tuple(extent if isinstance(extent, int) else -1 for extent in tensor.shape)
        return describe(self._reshaped(packed, shape), tensor)

    def unpack(self, value: ir.Value, tensor: Tensor, form: Form) -> ir.Value:
        """A hidden token gets a copy of a real one of its row: zeros could turn into NaN."""
        assert form.batch is not None
        spread, order, (outer, _, inner) = self._arrangement(tensor, form.batch, form.tokens)
        rows = self._reshaped(value, (outer, -1, inner))
        value = self.writer.apply("Gather", rows, self._slots, axis=1)
        if order != sorted(order):
            value = self._reshaped(value, tuple(spread[axis] for axis in order))
            value = self.writer.apply("Transpose", value, perm=np.argsort(order).tolist())
        return describe(self._reshaped(value, tensor.shape), tensor)

    def refilled(self, value: ir.Value, tensor: Tensor, form: Form) -> ir.Value:
        """A result with its hidden tokens filled as `unpack` fills them. It takes over the name."""
        name, value.name = value.name, self.writer.name()
        refilled = self.unpack(self.pack(value, tensor, form), tensor, form)
        refilled.name = name
        return refilled

    def zeroed(self, value: ir.Value, tensor: Tensor, axis: int) -> ir.Value:
        """An output with zeros at the hidden tokens. It takes over the name."""
        name, value.name = value.name, self.writer.name()
        shape = tuple(n if number in (0, axis) else 1 for number, n in enumerate(tensor.shape))
        real = self._reshaped(self._real, shape)
        if tensor.dtype == bool:
            return self.writer.apply("And", real, value, name=name)
        if tensor.dtype.name == "bfloat16":  # for which a CPU has no Where
            wide = self.writer.apply("Cast", value, to=int(ir.DataType.FLOAT))
            kept = self.writer.apply("Where", real, wide, self.writer.constant(np.zeros((), "f")))
            return self.writer.apply("Cast", kept, to=int(ir.DataType.BFLOAT16), name=name)
        zero = self.writer.constant(np.zeros((), tensor.dtype))
        return self.writer.apply("Where", real, value, zero, name=name)

    @cached_property
    def starts(self) -> ir.Value:
        """Where each row's tokens start among the packed ones, and where the last row's end."""
        ends = self.writer.apply("Gather", self._counted, self._integers(-1), axis=1)
        return self.writer.apply("Concat", self._integers([0]), ends, axis=0)

    def _arrangement(
        self, tensor: Tensor, batch_at: Extent, tokens_at: Extent
    ) -> tuple[Shape, list[int], Shape]:
        """Five axes of the tensor, the order that puts the tokens right behind the batch, and the
        three axes that then remain."""
        batch, tokens = self.packing.batch, self.packing.tokens
        size = product(tensor.shape)
        if isinstance(between := floor_div(batch_at, tokens * tokens_at), int):
            outer = floor_div(size, batch * batch_at)
            order = [0, 1, 2, 3, 4] if between == 1 else [0, 2, 1, 3, 4]
            flat = (outer * between, batch * tokens, tokens_at)
            return (outer, batch, between, tokens, tokens_at), order, flat
        outer, between = floor_div(size, tokens * tokens_at), floor_div(tokens_at, batch * batch_at)
        flat = (outer, batch * tokens, between * batch_at)
        return (outer, tokens, between, batch, batch_at), [0, 3, 1, 2, 4], flat

    @cached_property
    def _real(self) -> ir.Value:
        return self.writer.apply("Cast", self.mask, to=int(ir.DataType.BOOL))

    @cached_property
    def _computed(self) -> ir.Value:
        """The real tokens, and all of a row in which hidden ones could matter.

        That is a row with no token, one whose mask holds more than 0 and 1, and one that hides a
        position which the model reads whatever the mask says, as pooling by the first token does.
        """
        apply = self.writer.apply
        numbers = apply("Cast", self.mask, to=int(ir.DataType.FLOAT))
        zero, one = (self.writer.constant(np.array(n, np.float32)) for n in (0, 1))
        plain = apply(
            "And",
            apply("Equal", self._over_tokens("ReduceMax", numbers), one),
            apply("Not", apply("Less", self._over_tokens("ReduceMin", numbers), zero)),
        )
        for position in sorted(self.packing.fixed_reads):
            plain = apply(
                "And", plain, apply("Gather", self._real, self._integers([position]), axis=1)
            )
        return apply("Or", self._real, apply("Not", plain))

    @cached_property
    def _kept(self) -> ir.Value:
        """For each packed token, where it is in the flattened batch."""
        found = self.writer.apply("NonZero", self._reshaped(self._computed, (-1,)))
        return self._reshaped(found, (-1,))

    @cached_property
    def _positions(self) -> ir.Value:
        return self.writer.apply("Mod", self._kept, self._shape((self.packing.tokens,)))

    @cached_property
    def _counted(self) -> ir.Value:
        """For each token, how many are computed up to and including it."""
        ones = self.writer.apply("Cast", self._computed, to=int(ir.DataType.INT64))
        sums = self.writer.apply("CumSum", self._reshaped(ones, (-1,)), self._integers(0))
        return self._reshaped(sums, (self.packing.batch, self.packing.tokens))

    @cached_property
    def _slots(self) -> ir.Value:
        """For each token of the flattened batch, the packed one that it takes its values from."""
        apply = self.writer.apply
        ends = apply("Gather", self._counted, self._integers([-1]), axis=1)
        counted = apply("Where", self._computed, self._counted, ends)
        return self._reshaped(apply("Sub", counted, self._integers(1)), (-1,))

    def _over_tokens(self, op_type: str, value: ir.Value) -> ir.Value:
        if not takes_axes_as_input(op_type, self.opset):
            return self.writer.apply(op_type, value, axes=[1])
        return self.writer.apply(op_type, value, self._integers([1]))

    def _integers(self, numbers: int | list[int]) -> ir.Value:
        return self.writer.constant(np.array(numbers, np.int64))

    def _shape(self, shape: Shape) -> ir.Value:
        return self.arithmetic.tensor(known(np.array(shape, object), np.dtype(np.int64)), None)

    def _reshaped(self, value: ir.Value, shape: Shape) -> ir.Value:
        return self.writer.apply("Reshape", value, self._shape(shape))
