"""The launches that round a product's rows to integers, and what they leave in the workspace."""

from collections.abc import Iterator
from typing import Literal, TypeAlias

from fuseline_kernels.cuda.calls import Count, Descriptor, Offset, Real, TritonArgument, TritonCall
from fuseline_kernels.cuda.templates.template import FP32, INT8, INT32, Schedule, power_of_two
from fuseline_kernels.extents import ceil_div, minimum
from fuseline_kernels.problems.quantisation import Grid
from fuseline_kernels.tensors import DType

# "by_row" is ours, for the precision int8: the fixed rotation, and then a scale for each row.
Rule: TypeAlias = Grid | Literal["by_tensor", "by_row"]

_ELEMENTS = 1024  # of one step of a block: eight for each thread
_WIDEST = 4096  # the longest row that a block holds: sixteen warps of eight for each thread
_MOST_RANGES = 512  # every block that rounds reads them all


def grid_argument(grid: Grid | None) -> TritonArgument:
    """Passed at launch, so that layers share their cubins. A scale of 0 stands for no grid."""
    numbers = (grid.scale, grid.lowest, grid.highest) if grid else (0, 0, 0)
    return dict(zip(("scale", "lowest", "highest"), map(Real, numbers), strict=True))


class RoundedRows:
    """The rows of `x` as integers of `dtype`, each with a scale and, in int8, perhaps a shift."""

    def __init__(
        self, x: Descriptor, rule: Rule, dtype: DType, pitch: int, schedule: Schedule, *, sums: bool
    ) -> None:
        self._x, self._rule, self._pitch = x, rule, pitch
        rows = x.shape[0]
        data = schedule.allocate(dtype, rows, pitch)
        self.matrix = Descriptor(data, (rows, pitch), (pitch, 1), x.block)
        self.scales = schedule.allocate(FP32, rows)
        self.shifts = schedule.allocate(INT32, rows) if dtype == INT8 and rule != "by_row" else None
        self.sums = schedule.allocate(INT32, rows) if sums else None

    def calls(self, schedule: Schedule) -> Iterator[TritonCall]:
        rows, depth = self._x.shape
        x: TritonArgument = {
            "data": self._x.start,
            "rows": Count(rows),
            "stride": Offset(self._x.strides[0]),
            "depth": Count(depth, aligned=True),
        }
        out: TritonArgument = {
            "data": self.matrix.start,
            "pitch": Count(self._pitch, aligned=True),
            "scales": self.scales,
            "shifts": self.shifts,
            "sums": self.sums,
        }
        # A row's own scale needs all of the row, so a block holds as much of it as it can.
        columns = min(power_of_two(self._pitch), _WIDEST if self._rule == "by_row" else _ELEMENTS)
        tile = {"ROWS": max(_ELEMENTS // columns, 1), "COLUMNS": columns}
        blocks = ceil_div(rows, tile["ROWS"])
        if self._rule == "by_row":
            arguments = {"x": x, "out": out, **tile, "WHOLE": columns >= self._pitch}
            warps = 4 * max(columns // _ELEMENTS, 1)
            yield TritonCall("rounding.rotate_rows", (blocks,), arguments, warps)
            return
        rule: TritonArgument
        if isinstance(self._rule, Grid):
            rule = {"KIND": "given", "grid": grid_argument(self._rule)}
        else:
            parts, ranges = minimum(blocks, _MOST_RANGES), schedule.allocate(FP32, _MOST_RANGES, 2)
            yield TritonCall("rounding.find_range", (parts,), {"x": x, "ranges": ranges, **tile})
            found: TritonArgument = {"data": ranges, "parts": Count(parts), "MOST": _MOST_RANGES}
            rule = {"KIND": "by_tensor", "ranges": found}
        arguments = {"x": x, "rule": rule, "out": out, **tile}
        yield TritonCall("rounding.round_rows", (blocks,), arguments)
