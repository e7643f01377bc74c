"""Passes a quantisation grid to a native kernel."""

from fuseline_kernels.problems.quantisation import Grid
from fuseline_kernels.program import Argument


def grid_arguments(grid: Grid | None) -> tuple[Argument, ...]:
    """What `read_grid` of native/cpu/kernels/grid.h reads."""
    return (float(grid.scale), float(grid.lowest), float(grid.highest)) if grid else (None,)
