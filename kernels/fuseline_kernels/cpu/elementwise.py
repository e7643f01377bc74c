"""Turns a chain of steps into code for the native interpreter, which has few registers."""

from collections.abc import Iterator
from itertools import count

from fuseline_kernels.cpu.kernel import (
    CpuKernel,
    require_at_most,
    require_type,
    shape_arguments,
    view_arguments,
)
from fuseline_kernels.problems.elementwise import Elementwise, Step
from fuseline_kernels.problems.functions import FUNCTIONS
from fuseline_kernels.program import Argument, Bucket, Launch, Pointer
from fuseline_kernels.support import Unavailable
from fuseline_kernels.tensors import View

MAX_REGISTERS = 64
MAX_STEPS = 256


def _cheapened(step: Step, register: int) -> Iterator[Step]:
    """The step, or equivalent ones that start at `register`. A general power is slow."""
    match step:
        case Step("pow", (x, float(2))):
            yield Step("mul", (x, x))
        case Step("pow", (x, float(3))):
            yield from (Step("mul", (x, x)), Step("mul", (register, x)))
        case Step("pow", (x, float(-1))):
            yield Step("div", (1.0, x))
        case _:
            yield step


def _rewrite(problem: Elementwise) -> tuple[list[Step], dict[int, int]]:
    """The steps to run, and for some of their registers, the output that takes it."""
    first = len(problem.operands)
    renamed = list(range(first))
    steps: list[Step] = []
    for step in problem.steps:
        assert isinstance(step, Step)
        arguments = tuple(renamed[x] if isinstance(x, int) else x for x in step.arguments)
        steps += _cheapened(Step(step.function, arguments), first + len(steps))
        renamed.append(first + len(steps) - 1)
    outputs: dict[int, int] = {}
    for slot, result in enumerate(problem.results):
        register = renamed[result]
        if register < first or register in outputs:
            steps.append(Step("identity", (register,)))
            register = first + len(steps) - 1
        outputs[register] = slot
    return steps, outputs


class ElementwiseKernel(CpuKernel[Elementwise]):
    def launches(self) -> Bucket:
        problem = self.problem
        if not problem.is_plain:
            raise Unavailable("The CPU kernel has no integers, casts or lookups.")
        require_type(problem.outputs, "float32")
        steps, outputs = _rewrite(problem)
        require_at_most(len(steps), MAX_STEPS, "steps")
        first = len(problem.operands)
        # Values go by their repr, which tells register 1 from the constant 1.0, and 0.0 from -0.0.
        constants = {repr(x): x for step in steps for x in step.arguments if not isinstance(x, int)}
        places = {name: i for i, name in enumerate([*map(repr, range(first)), *constants])}
        last_use = {repr(x): i for i, step in enumerate(steps) for x in step.arguments}

        code: list[Argument] = []
        busy_until = dict.fromkeys(places.values(), len(steps))
        for i, step in enumerate(steps):
            sources = [places[repr(x)] for x in step.arguments]
            result = next(place for place in count() if busy_until.get(place, i) <= i)
            places[repr(first + i)] = result
            busy_until[result] = last_use.get(repr(first + i), i)
            output = Pointer("output", outputs[first + i]) if first + i in outputs else None
            code += [list(FUNCTIONS).index(step.function), *(sources * 3)[:3], result, output]
        require_at_most(len(busy_until), MAX_REGISTERS, "operands, constants and live values")

        arguments: list[Argument] = [*shape_arguments(problem.shape), first]
        for view in problem.operands:
            assert isinstance(view, View)
            arguments.append(problem.inputs[view.slot].dtype.name == "bool")
            arguments += [*view_arguments(problem, view, "float32", "bool"), 0, 0]
        arguments += [len(constants), *map(float, constants.values()), len(steps), *code]
        return Bucket((Launch("elementwise", tuple(arguments)),))
