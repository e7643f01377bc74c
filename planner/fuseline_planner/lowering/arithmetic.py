"""Computes sizes from the shapes of the inputs, so that no fused-away tensor is needed for one."""

from collections.abc import Callable
from functools import reduce

import numpy as np
import onnx_ir as ir

from fuseline_kernels.extents import Atom, Extent, terms
from fuseline_planner.graph.values import Value
from fuseline_planner.lowering.writer import Writer


class Arithmetic:
    """Each extent is a vector of one int64, and is computed once."""

    def __init__(self, writer: Writer, witness: Callable[[str], tuple[ir.Value, int]]) -> None:
        self._writer, self._witness = writer, witness
        self._computed: dict[Extent | Atom | tuple[Extent, ...], ir.Value] = {}

    def tensor(self, value: Value, name: str | None) -> ir.Value:
        writer, elements = self._writer, value.array()
        extents = tuple(elements.reshape(-1).tolist())
        if all(isinstance(extent, int) for extent in extents):
            return writer.constant(elements.astype(value.dtype), name)
        if extents not in self._computed:
            self._computed[extents] = writer.apply("Concat", *map(self._extent, extents), axis=0)
        vector = self._computed[extents]
        if len(value.shape) != 1:
            vector = writer.apply(
                "Reshape", vector, writer.constant(np.array(value.shape, np.int64))
            )
        return writer.apply("Cast", vector, to=int(ir.DataType.from_numpy(value.dtype)), name=name)

    def _extent(self, extent: Extent) -> ir.Value:
        if extent not in self._computed:
            if isinstance(extent, int):
                self._computed[extent] = self._writer.constant(np.array([extent], np.int64))
            else:
                products = (
                    self._fold("Mul", [*map(self._atom, atoms), *self._factor(atoms, factor)])
                    for atoms, factor in terms(extent)
                )
                self._computed[extent] = self._fold("Add", list(products))
        return self._computed[extent]

    def _factor(self, atoms: tuple[Atom, ...], factor: int) -> list[ir.Value]:
        return [] if atoms and factor == 1 else [self._extent(factor)]

    def _fold(self, op_type: str, operands: list[ir.Value]) -> ir.Value:
        return reduce(lambda a, b: self._writer.apply(op_type, a, b), operands)

    def _atom(self, atom: Atom) -> ir.Value:
        if atom not in self._computed:
            self._computed[atom] = self._evaluate(atom)
        return self._computed[atom]

    def _evaluate(self, atom: Atom) -> ir.Value:
        apply = self._writer.apply
        if atom.kind == "symbol":
            value, axis = self._witness(atom.text)
            return apply("Gather", apply("Shape", value), self._extent(axis))
        a, b = map(self._extent, atom.operands)
        if atom.kind == "div":  # Div rounds toward zero, and an extent rounds down
            return apply("Div", apply("Sub", a, apply("Mod", a, b)), b)
        # Min and Max take integers only from opset 12 on.
        return apply("Where", apply("Less", a, b), *((a, b) if atom.kind == "min" else (b, a)))
