"""Packs tokens for a card: the host computes the indices, and our kernels move the tokens.

So nothing is copied back from the card in the middle of a run, as NonZero's count would be.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fuseline_kernels import targets
from fuseline_kernels.extents import Extent, Shape, exact_div, product
from fuseline_kernels.problems.elementwise import Elementwise, Lookup, Ramp, Step
from fuseline_kernels.problems.unpadding import POSITIONS, SLOTS, SOURCES, Unpadding
from fuseline_kernels.support import SupportError
from fuseline_kernels.tensors import Tensor, View
from fuseline_planner.graph.layout import Layout
from fuseline_planner.independence.packing import REAL_TOKENS, Form
from fuseline_planner.lowering.card import Card
from fuseline_planner.lowering.packing import Packer
from fuseline_planner.lowering.writer import describe

_COUNTER = Tensor(np.dtype(np.int64), (REAL_TOKENS, 0))


class _Indices(NamedTuple):
    planes: ir.Value
    starts: ir.Value
    counter: ir.Value  # empty, with an axis as long as the packed tokens


@dataclass(frozen=True)
class CardPacker(Packer):
    """It uses ORT's nodes for tensors that no kernel of ours can move, such as doubles."""

    card: Card

    def pack(self, value: ir.Value, tensor: Tensor, form: Form) -> ir.Value:
        source: ir.Value | None = value
        held, packed = tensor, self.packing.packed(tensor)
        if form.batch is None:
            plane, rows = POSITIONS, self.packing.tokens
            outer = exact_div(product(tensor.shape), rows * form.tokens)
            assert outer is not None
            flat: Shape = (outer, rows, form.tokens)
        else:
            plane, (spread, order, flat) = (
                SOURCES,
                self._arrangement(tensor, form.batch, form.tokens),
            )
            if order != sorted(order):
                held = replace(tensor, shape=flat)
                source = self.card.copy(value, tensor, Layout.dense(spread).transposed(order), held)
        found = source and self._picked(source, held, flat, plane, REAL_TOKENS, packed)
        return found or super().pack(value, tensor, form)

    def unpack(self, value: ir.Value, tensor: Tensor, form: Form) -> ir.Value:
        assert form.batch is not None
        spread, order, (outer, tokens, inner) = self._arrangement(tensor, form.batch, form.tokens)
        moved = tuple(spread[axis] for axis in order)
        held = tensor if order == sorted(order) else replace(tensor, shape=moved)
        packed, flat = self.packing.packed(tensor), (outer, REAL_TOKENS, inner)
        found = self._picked(value, packed, flat, SLOTS, tokens, held)
        if found and order != sorted(order):
            back = Layout.dense(moved).transposed(np.argsort(order).tolist())
            found = self.card.copy(found, held, back, tensor)
        return found or super().unpack(value, tensor, form)

    def zeroed(self, value: ir.Value, tensor: Tensor, axis: int) -> ir.Value:
        shape, rank = tensor.shape, len(tensor.shape)
        own = tuple(product(shape[place + 1 :]) for place in range(rank))
        by_token = tuple({0: self.packing.tokens, axis: 1}.get(place, 0) for place in range(rank))
        zero = 2 if tensor.dtype.kind in "iu" else 0.0  # the ramp, or a constant
        problem = Elementwise(
            inputs=(tensor, self._problem.inputs[0]),
            outputs=(tensor,),
            shape=shape,
            operands=(View(0, own), View(1, by_token), Ramp((0,) * rank)),
            steps=(Step("where", (1, 0, zero)),),
            results=(3,),
        )
        if (found := self.card.compute(problem, [value, self.mask])) is None:
            return super().zeroed(value, tensor, axis)
        found.name, value.name = value.name, found.name
        return found

    @cached_property
    def starts(self) -> ir.Value:
        return self._indices.starts if self._indices else super().starts

    @cached_property
    def _problem(self) -> Unpadding:
        mask = self.card.operators.graph.values[self.packing.mask].tensor
        return Unpadding.of(mask, tuple(sorted(self.packing.fixed_reads)))

    @cached_property
    def _indices(self) -> _Indices | None:
        try:
            host = targets.select("cpu")
            (candidate,) = host.candidates(self._problem, "auto")
        except SupportError:
            return None
        program = host.build(self._problem, candidate)
        planes, starts, count = self.card.operators.write(program, [self.mask], candidate.kernel)
        # ORT reads a Reshape's target on the host, wherever the tensor is.
        empty = self.writer.constant(np.zeros((0, 0), _COUNTER.dtype))
        counter = describe(self.writer.apply("Reshape", empty, count), _COUNTER)
        return _Indices(planes, starts, counter)

    def _picked(
        self, value: ir.Value, held: Tensor, flat: Shape, plane: int, count: Extent, wanted: Tensor
    ) -> ir.Value | None:
        """Of a tensor seen as `flat`, the places along the middle axis that a plane lists."""
        if self._indices is None:
            return None
        outer, rows, inner = flat
        problem = Elementwise(
            inputs=(held, self._problem.outputs[0], _COUNTER),
            outputs=(wanted,),
            shape=(outer, count, inner),
            operands=(View(1, (0, 1, 0), plane * self.packing.batch * self.packing.tokens),),
            steps=(Lookup(View(0, (rows * inner, 0, 1)), 0, inner, rows),),
            results=(1,),
        )
        return self.card.compute(problem, [value, self._indices.planes, self._indices.counter])
