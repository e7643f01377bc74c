"""How a Linear is computed from integer weights, and which arrays go with the packed ones."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fuseline_kernels import hadamard
from fuseline_kernels.backend import Precision
from fuseline_kernels.cuda.calls import Address, Count, TritonArgument
from fuseline_kernels.cuda.limits import DEPTH_STEP
from fuseline_kernels.cuda.templates.rounding import RoundedRows, Rule
from fuseline_kernels.cuda.templates.template import FP32, INT8, INT32
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.problems.weight_formats import IntegerFormat
from fuseline_kernels.tensors import Array, Tensor

_DEEPEST_EXACT_SUM = (2**31 - 1) // 255**2  # a deeper one might not fit an int32
_SHORTEST_RUN = 16  # the least block of MatMulNBits; DequantizeLinear allows any


def _quantised(matrix: Array) -> dict[str, Array]:
    """Quantises each column to int8. A column with NaN or an infinity gets that as its scale."""
    scale = np.abs(matrix).max(0, keepdims=True) / np.float32(127)
    usable = np.isfinite(scale) & (scale > 0)
    steps = np.divide(matrix, scale, out=np.zeros_like(matrix), where=usable)
    return {"weight": np.rint(steps).clip(-127, 127).astype(INT8), "scale": scale}


@dataclass(frozen=True)
class IntegerProduct:
    """Either tensor cores multiply int8 by int8, or each tile of weights is widened to floats."""

    stored: IntegerFormat
    depth: int
    rule: Rule | None  # by which the rows are rounded

    @classmethod
    def of(cls, problem: Linear, precision: Precision) -> IntegerProduct | None:
        stored, depth, rounding = problem.integers, problem.depth, problem.row_rounding
        by_column = stored is not None and stored.bits == 8 and stored.block >= depth
        unrounded = rounding is None and not any(problem.product_grids)
        if precision == "int8" and unrounded and (stored is None or by_column):
            return cls(IntegerFormat(8, depth), depth, "by_row")
        if stored is None:
            return None
        # "by_block" only permits rounding, and a scale inside the sum would stall the tensor cores.
        return cls(stored, depth, None if rounding == "by_block" else rounding)

    @property
    def blocks(self) -> int:
        return -(-self.depth // self.stored.block)

    @property
    def in_int8(self) -> bool:
        whole = self.blocks == 1 and self.stored.zero_points != "float"
        return self.rule is not None and whole and self.depth <= _DEEPEST_EXACT_SUM

    @property
    def needs_row_sums(self) -> bool:
        return self.in_int8 and self.stored.zero_points != "none"

    def tensors(self, columns: int) -> dict[str, Tensor]:
        """The scales, zero points and column sums that accompany the packed matrix."""
        tensors = {"scale": Tensor(FP32, (self.blocks, columns))}
        if self.stored.zero_points != "none":
            dtype = INT8 if self.stored.zero_points == "integer" else FP32
            tensors["zero_point"] = Tensor(dtype, (self.blocks, columns))
        if self.in_int8 and self.rule != "by_row":
            tensors["sum"] = Tensor(INT32, (columns,))
        return tensors

    def arrays(self, problem: Linear, weights: Weights, i: int) -> dict[str, Array]:
        """Matrix i in bytes, and its part of `tensors`. The last axis of each is the columns."""
        if self.rule == "by_row":
            return _quantised(hadamard.rotated_columns(problem.matrix(weights, i)))
        names = ("weight", *self.stored.shapes(self.depth, problem.widths[i]))
        arrays = {name: weights[f"{name}{i}"] for name in names}
        integers = arrays["weight"] = arrays["weight"].astype(INT8, copy=False)
        if self.in_int8:
            zero_points = np.ravel(arrays.get("zero_point", 0)).astype(INT32)
            arrays["sum"] = integers.sum(0, INT32) - self.depth * zero_points
        if self.stored.bits == 4:
            even = np.pad(integers, ((0, self.depth % 2), (0, 0)))
            arrays["weight"] = even[::2] & 15 | even[1::2] << 4
        return arrays

    def run(self, block_k: int) -> int:
        """How many neighbouring weights of a tile are sure to share a scale."""
        return block_k if self.blocks == 1 else math.gcd(block_k, self.stored.block)

    @property
    def has_short_runs(self) -> bool:
        """Whether a tile's scales would take as much shared memory as its weights, or more."""
        return self.run(DEPTH_STEP) < _SHORTEST_RUN

    def widening(self, packed: Mapping[str, Address], columns: int, block_k: int) -> TritonArgument:
        """The argument of the kernel's `widened`. The epilogue applies a per-column scale."""
        if self.in_int8:
            return None
        return {
            "scales": packed["scale"] if self.blocks > 1 else None,
            "zero_points": packed.get("zero_point"),
            "columns": Count(columns, aligned=True),
            "last": Count(self.blocks - 1),
            "LENGTH": self.stored.block if self.blocks > 1 else block_k,
            "RUN": self.run(block_k),
        }

    def scaling(self, packed: Mapping[str, Address], rows: RoundedRows | None) -> TritonArgument:
        """The argument of the kernel's `rescaled`."""
        return {
            "row_scales": rows.scales if rows else None,
            "row_shifts": rows.shifts if rows else None,
            "row_sums": rows.sums if rows else None,
            "column_scales": packed["scale"] if self.blocks == 1 else None,
            "column_sums": packed.get("sum"),
            "zero_points": packed["zero_point"] if self.needs_row_sums else None,
        }
