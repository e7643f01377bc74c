"""Chains of functions. The kernel unrolls a list of steps, so no source code is generated."""

from collections.abc import Callable, Iterator
from itertools import cycle

from fuseline_kernels.cuda.calls import (
    Address,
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
    """Replaces a power of 2 or 3 by multiplications. A general power takes 100 instructions."""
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


class Spelled:
    """A problem as the kernel's `evaluate` takes it. The constants are the first registers."""

    def __init__(self, problem: Elementwise, address: Callable[[int, Extent], Address]) -> None:
        self._operands, self._address = problem.operands, address
        self._steps = list(map(_cheaper, problem.steps))
        self._lookups = [step for step in self._steps if isinstance(step, Lookup)]
        self._views = [*problem.operands, *(lookup.table for lookup in self._lookups)]
        self._axes = Axes(problem.shape, [View(0, view.strides) for view in self._views])
        given = (step.arguments for step in self._steps if isinstance(step, Step))
        self._constants = [x for arguments in given for x in arguments if isinstance(x, float)]
        self.shape = self._axes.shape or [1]

    @property
    def transposes(self) -> bool:
        in_memory = (self._strides(view) for view in self._views if isinstance(view, View))
        return any(each[-1] != 0 and each[-2:-1] == (1,) for each in in_memory)

    def register(self, number: int) -> int:
        return len(self._constants) + number

    def arguments(self) -> dict[str, TritonArgument]:
        unused = iter(range(len(self._constants)))

        def instruction(step: Step | Lookup) -> TritonArgument:
            if isinstance(step, Lookup):
                which = self._lookups.index(step)
                return {"FUNCTION": "lookup", "READS": (self.register(step.index), which)}
            reads = (
                next(unused) if isinstance(x, float) else self.register(x) for x in step.arguments
            )
            return {"FUNCTION": step.function, "READS": tuple(reads)}

        return {
            "constants": tuple(map(Real, self._constants)),
            "operands": tuple(map(self._operand, self._operands)),
            "lookups": tuple(
                {
                    "table": self._operand(x.table),
                    "stride": offset(x.stride),
                    "rows": Offset(x.rows),
                }
                for x in self._lookups
            ),
            "steps": tuple(map(instruction, self._steps)),
            "STEPS": len(self._steps),
            "batch": tuple(map(count, self.shape[:-1])),
        }

    def _strides(self, view: View | Ramp) -> tuple[TritonArgument, ...]:
        return self._axes.strides(View(0, view.strides)) or (0,)

    def _operand(self, view: View | Ramp) -> TritonArgument:
        stored = isinstance(view, View) and self._address(view.slot, view.offset)
        *batch, column = self._strides(view)
        return {
            "start": stored or offset(view.offset),
            "batch": tuple(batch),
            "column": column,
            "VARIES": column != 0,
            "RAMP": not stored,
            "BOOLEAN": bool(stored and stored.dtype.kind == "b"),
        }


class ElementwiseTemplate(KernelTemplate[Elementwise]):
    """Tensors keep their types at every precision, except the new rows of a key-value cache.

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
        spelled = Spelled(problem, self.input)
        *outer, columns = spelled.shape
        rows = product(outer)
        block = _block_columns(columns, rows, config["elements"], transposes=spelled.transposes)
        arguments: dict[str, TritonArgument] = {
            **spelled.arguments(),
            "results": tuple(
                {"data": self.output(slot), "REGISTER": spelled.register(result)}
                for slot, result in zip(range(len(self.outputs)), cycle(problem.results))
            ),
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
