"""A chain of functions of single elements, computed in one pass over memory."""

from dataclasses import dataclass

import numpy as np

from fuseline_kernels.extents import Shape
from fuseline_kernels.problems.functions import FUNCTIONS
from fuseline_kernels.problems.problem import Problem, Weights
from fuseline_kernels.tensors import Array, Sizes, View


@dataclass(frozen=True)
class Step:
    """One of `FUNCTIONS`. An int argument is the number of a register; a float is a constant."""

    function: str
    arguments: tuple[int | float, ...]

    def __eq__(self, other: object) -> bool:
        # Register 1 and the constant 1.0 are equal as numbers, and so are 0.0 and -0.0.
        return repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


@dataclass(frozen=True, kw_only=True)
class Elementwise(Problem):
    """The operands fill the first registers and each step the next one, all in fp32.

    Operands are floats or booleans. Output i is a dense float tensor over `shape`, and takes
    register `results[i]`.
    """

    shape: Shape
    operands: tuple[View, ...]
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def compute(
        self, inputs: list[Array], weights: Weights, outputs: list[Array], sizes: Sizes
    ) -> None:
        registers = [
            view.over(inputs, self.shape, sizes).astype(np.float32) for view in self.operands
        ]
        with np.errstate(all="ignore"):
            for step in self.steps:
                arguments = [
                    registers[argument].astype(float) if isinstance(argument, int) else argument
                    for argument in step.arguments
                ]
                registers.append(np.asarray(FUNCTIONS[step.function](*arguments), np.float32))
        for output, register in zip(outputs, self.results, strict=True):
            output[...] = registers[register].reshape(output.shape)
