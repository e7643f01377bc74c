"""Chains of functions. The kernel unrolls a list of steps, so no source is ever put together."""

from collections.abc import Iterator
from itertools import cycle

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
from fuseline_kernels.cuda.templates.template import (
    FLOATS,
    Config,
    KernelTemplate,
    Schedule,
    power_of_two,
    retyped,
)
from fuseline_kernels.extents import Extent, ceil_div, product
from fuseline_kernels.problems.elementwise import CASTS, Elementwise, Lookup, Ramp, Step
from fuseline_kernels.problems.functions import FUNCTIONS
from fuseline_kernels.support import Unavailable
from fuseline_kernels.tensors import View

_SECTOR_ROWS = 32  # of a tile that transposes, so that it uses all of each sector that it reads


def _cheaper(step: Step | Lookup) -> Step | Lookup:
    """A general power takes about a hundred instructions."""
    if isinstance(step, Step) and step.function == "pow" and isinstance(step.arguments[1], float):
        for exponent, function in ((2.0, "square"), (3.0, "cube")):
            if step.arguments[1] == exponent:
                return Step(function, step.arguments[:1])
    return step


def _block_columns(columns: Extent, rows: Extent, elements: int, *, transposes: bool) -> int:
    if rows == 1:
        return elements
    if transposes:
        elements //= _SECTOR_ROWS
    if not isinstance(columns, int):
        return min(128, elements)
    block = min(power_of_two(columns), elements)
    while block > 32 and -columns % block * 8 > columns:  # over an eighth would be padding
        block //= 2
    return block


class ElementwiseTemplate(KernelTemplate[Elementwise]):
    """Tensors keep their types at every precision, but for the new rows of a cache.

    What other engines leave to a chain is mostly masks, angles and the residual stream, and none
    of those survives a half type.
    """

    def declare(self) -> None:
        for step in self.problem.steps:
            if isinstance(step, Step) and step.function not in {*FUNCTIONS, *CASTS}:
                raise Unavailable(f"there is no CUDA kernel for the function {step.function!r}")
        dtype = FLOATS.get(self.precision, self.outputs[0].dtype)
        if self.problem.extends_cache and dtype != self.outputs[0].dtype:
            self.inputs = retyped(self.inputs, dtype, len(self.inputs) - 1)
            self.outputs += retyped(self.outputs, dtype)

    def configs(self, rows: int | None) -> list[Config]:
        narrowest = min(tensor.dtype.itemsize for tensor in self.outputs)
        per_thread = 16 // max(narrowest, 2)  # 16 booleans would take too many registers
        return [{"elements": 32 * warps * per_thread, "warps": warps} for warps in (4, 8)]

    def calls(self, config: Config, schedule: Schedule) -> Iterator[TritonCall]:
        problem = self.problem
        lookups = [step for step in problem.steps if isinstance(step, Lookup)]
        views = [*problem.operands, *(lookup.table for lookup in lookups)]
        axes = Axes(problem.shape, [View(0, view.strides) for view in views])
        *outer, columns = axes.shape or [1]
        rows = product(outer)
        steps = list(map(_cheaper, problem.steps))
        arguments_of = (step.arguments for step in steps if isinstance(step, Step))
        constants = [a for given in arguments_of for a in given if isinstance(a, float)]
        # In the kernel the constants are the first registers, in the order of their use.
        unused = iter(range(len(constants)))

        def register(argument: int | float) -> int:
            return next(unused) if isinstance(argument, float) else len(constants) + argument

        def strides(view: View | Ramp) -> tuple[TritonArgument, ...]:
            return axes.strides(View(0, view.strides)) or (0,)

        def operand(view: View | Ramp) -> TritonArgument:
            stored = isinstance(view, View) and self.input(view.slot, view.offset)
            return {
                "start": stored or offset(view.offset),
                "batch": strides(view)[:-1],
                "column": strides(view)[-1],
                "VARIES": strides(view)[-1] != 0,
                "RAMP": not stored,
                "BOOLEAN": bool(stored and stored.dtype.kind == "b"),
            }

        def instruction(step: Step | Lookup) -> TritonArgument:
            if isinstance(step, Lookup):
                return {"FUNCTION": "lookup", "READS": (register(step.index), lookups.index(step))}
            return {"FUNCTION": step.function, "READS": tuple(map(register, step.arguments))}

        in_memory = (strides(view) for view in views if isinstance(view, View))
        transposes = any(each[-1] != 0 and each[-2:-1] == (1,) for each in in_memory)
        block = _block_columns(columns, rows, config["elements"], transposes=transposes)
        arguments: dict[str, TritonArgument] = {
            "constants": tuple(map(Real, constants)),
            "operands": tuple(map(operand, problem.operands)),
            "lookups": tuple(
                {"table": operand(x.table), "stride": offset(x.stride), "rows": Offset(x.rows)}
                for x in lookups
            ),
            "steps": tuple(map(instruction, steps)),
            "STEPS": len(steps),
            "results": tuple(
                {"data": self.output(slot), "REGISTER": register(result)}
                for slot, result in zip(range(len(self.outputs)), cycle(problem.results))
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
