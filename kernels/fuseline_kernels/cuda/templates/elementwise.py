"""Chains of functions. The kernel unrolls a list of steps, so no source is ever put together."""

from collections.abc import Iterator

from fuseline_kernels.cuda.calls import (
    Count,
    Offset,
    Real,
    TritonArgument,
    TritonCall,
    count,
    offset,
)
from fuseline_kernels.cuda.templates.axes import Axes
from fuseline_kernels.cuda.templates.template import Config, KernelTemplate, Schedule, power_of_two
from fuseline_kernels.extents import Extent, ceil_div, product
from fuseline_kernels.problems.elementwise import Elementwise, Step
from fuseline_kernels.problems.functions import FUNCTIONS
from fuseline_kernels.support import Unavailable


def _cheaper(step: Step) -> Step:
    """A general power takes about a hundred instructions."""
    if step.function == "pow" and isinstance(step.arguments[1], float):
        for exponent, function in ((2.0, "square"), (3.0, "cube")):
            if step.arguments[1] == exponent:
                return Step(function, step.arguments[:1])
    return step


def _block_columns(columns: Extent, rows: Extent, elements: int) -> int:
    if rows == 1:
        return elements
    if not isinstance(columns, int):
        return 128
    block = min(power_of_two(columns), elements)
    while block > 32 and -columns % block * 8 > columns:  # over an eighth would be padding
        block //= 2
    return block


class ElementwiseTemplate(KernelTemplate[Elementwise]):
    """Tensors keep their types at every precision.

    What other engines leave to a chain is mostly masks, angles and the residual stream, and none
    of those survives a half type.
    """

    def declare(self) -> None:
        for step in self.problem.steps:
            if step.function not in FUNCTIONS:
                raise Unavailable(f"there is no CUDA kernel for the function {step.function!r}")

    def configs(self, rows: int | None) -> list[Config]:
        per_thread = 16 // min(tensor.dtype.itemsize for tensor in self.outputs)
        return [{"elements": 32 * warps * per_thread, "warps": warps} for warps in (4, 8)]

    def calls(self, config: Config, schedule: Schedule) -> Iterator[TritonCall]:
        problem = self.problem
        axes = Axes(problem.shape, problem.operands)
        *outer, columns = axes.shape or [1]
        rows = product(outer)
        steps = list(map(_cheaper, problem.steps))
        constants = [a for step in steps for a in step.arguments if isinstance(a, float)]
        # In the kernel the constants are the first registers, in the order of their use.
        unused = iter(range(len(constants)))

        def register(argument: int | float) -> int:
            return next(unused) if isinstance(argument, float) else len(constants) + argument

        block = _block_columns(columns, rows, config["elements"])
        arguments: dict[str, TritonArgument] = {
            "constants": tuple(map(Real, constants)),
            "operands": tuple(
                {
                    "data": self.input(view.slot, view.offset),
                    "batch": axes.strides(view)[:-1],
                    "column": (axes.strides(view) or (0,))[-1],
                    "BOOLEAN": self.inputs[view.slot].dtype.kind == "b",
                }
                for view in problem.operands
            ),
            "steps": tuple(
                {"FUNCTION": step.function, "READS": tuple(map(register, step.arguments))}
                for step in steps
            ),
            "STEPS": len(steps),
            "results": tuple(
                {"data": self.output(slot), "REGISTER": register(result)}
                for slot, result in enumerate(problem.results)
            ),
            "batch": tuple(map(count, outer)),
            "rows": Count(rows) if outer else 1,
            "columns": offset(columns) if outer else Offset(columns),
            "column_tiles": Count(ceil_div(columns, block)),
            "ROWS": config["elements"] // block,
            "COLUMNS": block,
        }
        grid = (ceil_div(rows, config["elements"] // block) * ceil_div(columns, block),)
        # Each step rounds, as it does in the source: a floor or a comparison may come next.
        yield TritonCall(
            "elementwise.elementwise", grid, arguments, config["warps"], contracts=False
        )
