"""The last arguments of a product with integer weights: its activation and its outputs."""

from collections.abc import Sequence

from fuseline_kernels.cpu.grids import grid_arguments
from fuseline_kernels.cpu.kernel import (
    activation_number,
    grouped_launches,
    require_dense_rows,
    require_type,
)
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.program import Argument, Launch, Pointer
from fuseline_kernels.support import Unavailable


def _outputs(problem: Linear, offsets: Sequence[int]) -> list[tuple[Argument, ...]]:
    grids = problem.product_grids or (None,) * len(problem.widths)
    matrices = [
        (Pointer("weight", 0, offset), *grid_arguments(grid))
        for offset, grid in zip(offsets, grids, strict=True)
    ]
    saved = Pointer("output", 1) if problem.saves_preactivation else None
    if problem.gated:
        return [(problem.widths[0], *matrices[0], *matrices[1], Pointer("output", 0), saved)]
    return [
        (width, *matrices[slot], None, Pointer("output", slot), saved)
        for slot, width in enumerate(problem.widths)
    ]


def launches_for_outputs(
    entry: str, shared: tuple[Argument, ...], problem: Linear, offsets: Sequence[int]
) -> tuple[Launch, ...]:
    """`offsets` are those of the packed matrices, in bytes."""
    if problem.rotations:
        raise Unavailable("the CPU's linear kernel has no rotary embedding")
    require_type(problem.outputs, "float32")
    require_dense_rows(problem.x, problem.depth)
    shared = (*shared, activation_number(problem.activation))
    return grouped_launches(entry, shared, _outputs(problem, offsets))
