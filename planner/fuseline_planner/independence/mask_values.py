"""What a tensor that is computed from the mask holds, where the mask is 0 and where it is 1."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fuseline_kernels.extents import Extent, exact_div
from fuseline_kernels.problems.functions import FUNCTIONS
from fuseline_planner.graph import ramps
from fuseline_planner.graph.layout import Layout, align, merged
from fuseline_planner.graph.masks import Visibility
from fuseline_planner.graph.rules.site import known
from fuseline_planner.graph.values import FLOATS, Derived, Value
from fuseline_planner.independence.strides import split

HIDDEN = -1e4  # the mildest fill that exporters hide a key with
_DEEPEST = 24  # operations between the mask and the tensor


@dataclass(frozen=True)
class MaskEvaluator:
    """Works out the one number that a view holds where the mask is `given`; None if it can't."""

    mask: Value
    stride: Extent  # of the tokens in question, in the views that are read
    given: float
    learned: float | None = None  # what stands for a bias from a table of weights
    # The token in question is the first of its row if `given` is 1, and was appended if it is 0.
    at_ends: bool = False
    past: Extent = 0  # entries at the start of the mask's rows, which the views leave out
    evaluated: set[Value] = field(default_factory=set)  # the roots whose number was found
    _numbers: dict[tuple[Value, Layout], float | None] = field(default_factory=dict, init=False)

    def number(self, value: Value, depth: int = 0) -> float | None:
        # A tensor that is read twice at each of many levels has exponentially many paths.
        if (key := (value.root, value.layout)) not in self._numbers:
            self._numbers[key] = self._evaluate(value, depth)
        return self._numbers[key]

    def _evaluate(self, value: Value, depth: int) -> float | None:
        if value.scalar is not None:
            return value.scalar
        if self._is_mask(value):
            return self.given
        if (level := _level(ramps.ramp_of(value))) is not None:
            return level
        kind, given = _formula(value.root)
        table = given[0] if kind == "gather" else value
        if table.root.is_constant and table.dtype in FLOATS:
            return self.learned
        if depth > _DEEPEST or (kind != "cast" and kind not in FUNCTIONS):
            return None
        operands = [*filter(None, map(value.rebased, given))]
        if len(operands) != len(given):
            return None
        numbers = [self.number(operand, depth + 1) for operand in operands]
        if self.at_ends and kind in ("less", "less_equal") and self._is_before_end(kind, *operands):
            return self.given
        if None in numbers and kind in ("less", "less_equal", "equal"):
            numbers = _gap(*operands)
        if (result := _applied(kind, numbers)) is None:
            return None
        self.evaluated.add(value.root)
        with np.errstate(all="ignore"):
            return float(np.array(result).astype(value.dtype))

    def score(self, mask: Value | Visibility, *, own_key: bool = False) -> float | None:
        """What one of attention's masks makes of a score of 0, apart from causality."""
        tensor = mask.keep if isinstance(mask, Visibility) else mask
        if tensor is None:
            return 0
        if not own_key:
            number = self.number(tensor)
        elif seen := _diagonal(tensor):
            number = replace(self, past=tensor.shape[2] - tensor.shape[1]).number(seen)
        else:
            return None
        if number is None or not isinstance(mask, Visibility):
            return number
        return 0 if number else mask.fill

    def _is_before_end(self, kind: str, position: Value, count: Value) -> bool:
        """Whether this compares a token's position with the sum of its row of the mask."""
        ramp = ramps.ramp_of(position)
        found = ramp and split(ramp, self.mask.shape[1], self.stride)
        if not found or found[0] != 1 or _level(found[1]) != int(kind == "less_equal"):
            return False
        total = count.root.producer
        while total and total.kind == "cast" and _holds_any_length(total.result):
            total = total.inputs[0].root.producer
        if not total or total.kind != "sum_over" or not _holds_any_length(total.result):
            return False
        (x,) = total.inputs
        if x.shape != self.mask.shape or total.attributes["axes"] != [1]:
            return False
        return all(MaskEvaluator(self.mask, 1, given).number(x) == given for given in (0, 1))

    def _is_mask(self, value: Value) -> bool:
        tokens = self.mask.shape[1]
        read = tokens - self.past
        found = split(value.layout, read, self.stride) if value.root is self.mask else None
        if found is None or (found[0], found[1].offset) != (1, self.past):
            return False
        return all(exact_div(factor.stride, tokens) is not None for factor in found[1].flat)


def _holds_any_length(value: Value) -> bool:
    return value.dtype.kind == "i" and value.dtype.itemsize >= 4


def origin(value: Value) -> Value:
    """The view of the graph's own tensor behind a mask that a matcher has negated or scaled."""
    for below in value.root.derived_from[:1]:
        seen = value.rebased(below) if isinstance(below, Value) else None
        assert seen is not None  # both roots are dense, and of one shape
        return origin(seen)
    return value


def _formula(root: Value) -> tuple[str, Sequence[Value]]:
    if root.producer:
        return root.producer.kind, root.producer.inputs
    if not isinstance(root.source, Derived):
        return "", ()
    operands = (x if isinstance(x, Value) else known(x, x.dtype) for x in root.derived_from)
    return root.source.op_type.lower(), [operand.broadcast(root.shape) for operand in operands]


def _diagonal(value: Value) -> Value | None:
    """Of a view over (batch, queries, keys), the elements where a query is its own key."""
    _, queries, keys = value.shape
    newest = Layout.of((queries,), [1], keys - queries)  # the keys of a cache come first

    def step(whole: Layout) -> Layout | None:
        layout = whole if queries == keys else whole.indexed(2, newest)
        if layout is None or (aligned := align(layout.axes[1:])) is None:
            return None
        strides = map(sum, zip(*aligned[1], strict=True))
        return Layout(
            (layout.axes[0], merged(zip(aligned[0], strides, strict=True))), layout.offset
        )

    return value.view(step)


def _level(ramp: Layout | None) -> float | None:
    if ramp and isinstance(ramp.offset, int) and all(factor.stride == 0 for factor in ramp.flat):
        return ramp.offset
    return None


def _gap(a: Value, b: Value) -> list[float | None]:
    """Two numbers that compare as these positions do."""
    low, high = ramps.ramp_of(a), ramps.ramp_of(b)
    return [0, _level(low and high and ramps.plus(high, ramps.times(low, -1)))]


def _applied(kind: str, numbers: list[float | None]) -> float | None:
    given = [number for number in numbers if number is not None]
    if kind == "where" and numbers[0] is not None:
        return numbers[1 if numbers[0] else 2]
    if kind == "where" and numbers[1] == numbers[2]:
        return numbers[1]
    if kind == "cast":
        return numbers[0]
    if len(given) == len(numbers):
        with np.errstate(all="ignore"):
            return float(FUNCTIONS[kind](*map(np.float64, given)))
    # One operand may decide the result, as long as the other is an ordinary number.
    decisive = {
        "and": given == [0],
        "mul": given == [0],
        "or": given == [1],
        "add": bool(given) and given[0] <= HIDDEN,
    }
    return given[0] if decisive.get(kind) else None
