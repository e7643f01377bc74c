"""Turns a chain of steps into code for the native interpreter, which has few registers."""

from collections.abc import Iterator
from itertools import count
from math import isnan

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
NATIVE_FUNCTIONS = [*FUNCTIONS, "round_to_grid"]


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


def _rounding(step: Step, earlier: list[Step], first: int) -> Step | None:
    """If this step ends a div, round, max, min, mul chain that quantises, one step for all five."""
    constants: list[float] = []
    value: float = 0
    for function in ("mul", "min", "max", "round", "div"):
        if constants:
            if not isinstance(value, int) or value < first:
                return None
            step = earlier[value - first]
        value, *rest = step.arguments
        if step.function != function or any(isinstance(x, int) or isnan(x) for x in rest):
            return None
        constants += rest
    scale, highest, lowest, divisor = constants
    return Step("round_to_grid", (value, scale, lowest, highest)) if scale == divisor else None


def _live_steps(problem: Elementwise) -> dict[int, Step]:
    """By register, the steps that the results still need once each rounding is one step."""
    first = len(problem.operands)
    steps = [step for step in problem.steps if isinstance(step, Step)]
    live: dict[int, Step] = {}
    needed = set(problem.results)
    for register, step in reversed(list(enumerate(steps, first))):
        if register in needed:
            live[register] = _rounding(step, steps, first) or step
            needed.update(x for x in live[register].arguments if isinstance(x, int))
    return dict(reversed(live.items()))


def _rewrite(problem: Elementwise) -> tuple[list[Step], dict[int, int]]:
    """The steps to run, and for some of their registers, the output that takes it."""
    first = len(problem.operands)
    renamed = {register: register for register in range(first)}
    steps: list[Step] = []
    for register, step in _live_steps(problem).items():
        arguments = tuple(renamed[x] if isinstance(x, int) else x for x in step.arguments)
        steps += _cheapened(Step(step.function, arguments), first + len(steps))
        renamed[register] = first + len(steps) - 1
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
            raise Unavailable("The CPU kernel does not support integers, casts or lookups.")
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
            code += [NATIVE_FUNCTIONS.index(step.function), *(sources * 4)[:4], result, output]
        require_at_most(len(busy_until), MAX_REGISTERS, "operands, constants and live values")

        arguments: list[Argument] = [*shape_arguments(problem.shape), first]
        for view in problem.operands:
            assert isinstance(view, View)
            arguments.append(problem.inputs[view.slot].dtype.name == "bool")
            arguments += [*view_arguments(problem, view, "float32", "bool"), 0, 0]
        arguments += [len(constants), *map(float, constants.values()), len(steps), *code]
        return Bucket((Launch("elementwise", tuple(arguments)),))
