"""Remembers the operations that a kernel's source came to, so that later blocks just repeat them.

Most of the interpreter's time goes to Triton's front end, which works out types and shapes anew
for each operation of each block. They are the same in all blocks that take the same branches.
"""

from dataclasses import dataclass, field
from operator import getitem

from triton.runtime.interpreter import TensorHandle


@dataclass
class Trace:
    """A stretch of operations. Each adds its result to the block's list of values."""

    # A function, its arguments, and for those that vary, their positions and their values' numbers.
    steps: list = field(default_factory=list)
    # Unless the kernel ends here, what follows depends on the last value.
    branches: dict = field(default_factory=dict)

    def repeat(self, values):
        """Whether the kernel came to its end. If not, it took a branch that is new."""
        trace = self
        while trace and trace.steps:
            for function, arguments, varying in trace.steps:
                arguments = list(arguments)
                for position, number in varying:
                    arguments[position] = values[number]
                values.append(function(*arguments))
            if not trace.branches:
                return True
            trace = trace.branches.get(values[-1])
        return False


class Recording:
    """One block's run through the source, of which the first steps may have been repeated already.

    Those may have stored or counted, so they are not done again, but answered from `values`.
    """

    def __init__(self, values, parameters):
        self._values, self._count = values, parameters
        self._numbers = {id(value): number for number, value in enumerate(values[:parameters])}
        self._constants = {}  # holds them, so that their ids stay theirs
        self._path, self._steps = [], []

    def call(self, function, *arguments, varies=False):
        """What depends on no parameter and no block is computed now, once and for all."""
        arguments = [self._gathered(each) for each in arguments]
        if varies or any(id(each) in self._numbers for each in arguments):
            result = self._step(function, arguments)
            if isinstance(result, tuple):
                return tuple(self._step(getitem, (result, i)) for i in range(len(result)))
            return result
        result = function(*arguments)
        parts = result if isinstance(result, tuple) else (result,)
        self._constants.update((id(part), part) for part in parts)
        return result

    def branch(self, handle):
        """The number in a scalar, on which the source's course depends."""
        if id(self._gathered(handle)) not in self._numbers:
            return _item(handle)
        number = self._step(_item, (handle,))
        self._path.append((self._steps, number))
        self._steps = []
        return number

    def add_to(self, trace):
        for steps, number in self._path:
            trace.steps = trace.steps or steps
            trace = trace.branches.setdefault(number, Trace())
        trace.steps = [*self._steps, (_list, (), ())]  # even an empty stretch is now known

    def _gathered(self, argument):
        if isinstance(argument, list) and any(isinstance(a, TensorHandle) for a in argument):
            return self.call(_list, *argument)
        known = id(argument) in self._numbers or id(argument) in self._constants
        assert known or not isinstance(argument, TensorHandle), "an operation was not recorded"
        return argument

    def _step(self, function, arguments):
        numbers = [self._numbers.get(id(each)) for each in arguments]
        varying = [(at, number) for at, number in enumerate(numbers) if number is not None]
        fixed = [each if n is None else None for each, n in zip(arguments, numbers, strict=True)]
        self._steps.append((function, fixed, varying))
        if self._count == len(self._values):
            self._values.append(function(*arguments))
        result = self._values[self._count]
        if isinstance(result, TensorHandle | list | tuple):  # Python shares numbers, and None
            self._numbers[id(result)] = self._count
        self._count += 1
        return result


def _item(handle):
    return handle.data.item()


def _list(*items):
    return list(items)
