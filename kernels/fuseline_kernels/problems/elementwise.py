"""A chain of functions of single elements, computed in one pass over memory."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from fuseline_kernels.extents import Extent, Shape, evaluate
from fuseline_kernels.problems.functions import FUNCTIONS
from fuseline_kernels.problems.problem import Problem, Weights
from fuseline_kernels.tensors import Array, Sizes, View

# Steps that convert to a type, under that type's name.
CASTS = {
    np.dtype(kind).name: np.dtype(kind)
    for kind in (
        *(bool, np.int8, np.uint8, np.int32, np.int64),
        *(np.float16, ml_dtypes.bfloat16, np.float32),
    )
}
# The functions that take integers too.
ON_INTEGERS = frozenset(
    {"identity", "add", "sub", "mul", "abs", "max", "min", "less", "less_equal", "equal", "where"}
)


@dataclass(frozen=True)
class Step:
    """One of `FUNCTIONS` or `CASTS`. An int argument is a register; a float is a constant."""

    function: str
    arguments: tuple[int | float, ...]

    def __eq__(self, other: object) -> bool:
        # Register 1 and the constant 1.0 are equal as numbers, and so are 0.0 and -0.0.
        return repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


@dataclass(frozen=True)
class Ramp:
    """An operand that is computed, as by Range: each element is offset + sum(index * stride)."""

    strides: Shape
    offset: Extent = 0

    def elements(self, shape: Shape, sizes: Sizes) -> Array:
        grids = np.indices([evaluate(extent, sizes) for extent in shape])
        strides = np.array([evaluate(stride, sizes) for stride in self.strides], np.int64)
        return np.asarray(np.tensordot(strides, grids, 1) + evaluate(self.offset, sizes))


@dataclass(frozen=True)
class Lookup:
    """A step that reads `table`, moved on by `stride` times the integer in register `index`.

    It gives 0, and reads nothing, where that integer is not in range(rows).
    """

    table: View
    index: int
    stride: Extent
    rows: Extent

    def read(self, inputs: list[Array], index: Array, shape: Shape, sizes: Sizes) -> Array:
        table = inputs[self.table.slot].reshape(-1)
        first = Ramp(self.table.strides, self.table.offset).elements(shape, sizes)
        inside = (index >= 0) & (index < evaluate(self.rows, sizes))
        found = np.zeros(first.shape, table.dtype)
        found[inside] = table[np.asarray(first + index * evaluate(self.stride, sizes))[inside]]
        return found


def _held(elements: Array) -> Array:
    elements = np.asarray(elements)
    return elements.astype(np.int64 if elements.dtype.kind in "iu" else np.float32)


def _applied(step: Step, registers: list[Array]) -> Array:
    given = [registers[x] if isinstance(x, int) else np.asarray(x) for x in step.arguments]
    if step.function in CASTS:
        return given[0].astype(CASTS[step.function])
    return FUNCTIONS[step.function](*(x if x.dtype.kind == "i" else x.astype(float) for x in given))


@dataclass(frozen=True, kw_only=True)
class Elementwise(Problem):
    """The operands fill the first registers and each step the next one.

    A register holds floats and booleans in fp32, and integers in 64 bits. Output i is dense over
    `shape`, and takes register `results[i]`. The CPU's kernel has no integers, and so no ramps,
    lookups or casts.
    """

    shape: Shape
    operands: tuple[View | Ramp, ...]
    steps: tuple[Step | Lookup, ...]
    results: tuple[int, ...]
    # It appends its last input to a key-value cache. At a reduced precision that input comes from a
    # product, and attention wants the result narrow too.
    extends_cache: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether it only applies `FUNCTIONS` to floats and booleans that it reads in place."""
        return (
            all(isinstance(operand, View) for operand in self.operands)
            and all(isinstance(step, Step) and step.function not in CASTS for step in self.steps)
            and all(tensor.dtype.kind not in "iu" for tensor in self.inputs)
        )

    def compute(
        self, inputs: list[Array], weights: Weights, outputs: list[Array], sizes: Sizes
    ) -> None:
        registers = [
            operand.elements(self.shape, sizes)
            if isinstance(operand, Ramp)
            else _held(operand.over(inputs, self.shape, sizes))
            for operand in self.operands
        ]
        shape = [evaluate(extent, sizes) for extent in self.shape]
        with np.errstate(all="ignore"):
            for step in self.steps:
                if isinstance(step, Lookup):
                    result = step.read(inputs, registers[step.index], self.shape, sizes)
                else:
                    result = _applied(step, registers)
                registers.append(np.broadcast_to(_held(result), shape))
            for output, register in zip(outputs, self.results, strict=True):
                output[...] = registers[register].reshape(output.shape)
