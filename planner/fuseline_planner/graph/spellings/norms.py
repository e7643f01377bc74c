"""The core of a decomposed LayerNorm or RMSNorm: d / sqrt(mean(d * d) + epsilon).

Flax and Keras multiply the scale into the reciprocal first. Flax takes the variance as
mean(x * x) - mean(x) ** 2, and Keras multiplies x and its mean apart.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fuseline_kernels.extents import Extent, exact_div, product
from fuseline_planner.graph.layout import merged
from fuseline_planner.graph.semantic import Lookalike, SemanticGraph
from fuseline_planner.graph.spellings.raising import Spelling
from fuseline_planner.graph.values import FLOATS, Operation, Value, made_by, scaled
from fuseline_planner.rewriting.origins import is_added


class _Matcher:
    """Walks back from the division, and gathers the operations that it passes."""

    def __init__(self) -> None:
        self.parts: list[Operation] = []

    def take(self, value: Value, *kinds: str) -> Operation | None:
        operation = made_by(value, *kinds)
        if operation:
            self.parts.append(operation)
        return operation

    def uncast(self, value: Value) -> Value:
        cast = made_by(value, "cast")
        if cast and is_added(cast.nodes[0]):  # it widens a file for a CPU, whose norm needs fp32
            return value
        if cast and cast.inputs[0].dtype in FLOATS and value.dtype.itemsize == 4:
            self.parts.append(cast)
            return cast.inputs[0]
        return value

    def power(self, value: Value, wanted: float) -> Value | None:
        """The v of which `value` is v ** wanted, through roots, reciprocals and powers."""
        if wanted == 1:
            return value
        operation = self.take(value, "sqrt", "div", "pow", "cast")
        if operation is None or operation.inputs[0].dtype not in FLOATS:
            return None
        a, b = operation.inputs[0], operation.inputs[-1]
        if operation.kind == "div":
            return self.power(b, -wanted) if a.scalar == 1 else None
        exponent = {"sqrt": 0.5, "cast": 1.0}.get(operation.kind, b.scalar)
        return self.power(a, wanted / exponent) if exponent else None

    def plus_number(self, value: Value) -> tuple[Value, float]:
        if addition := made_by(value, "add"):
            for rest, number in addition.orders():
                if number.scalar is not None:
                    self.parts.append(addition)
                    return rest, number.scalar
        return value, 0.0

    def mean(self, value: Value) -> tuple[Operation, Extent] | None:
        """The reduction, and the count of elements that it averages."""
        factor = 1.0
        if (scaling := value.whole) and (found := scaled(scaling)):
            self.parts.append(scaling)
            value, factor = found
        reduction = self.take(value, "mean_over", "sum_over")
        if reduction is None:
            return None
        count = product(reduction.inputs[0].shape[axis] for axis in reduction.attributes["axes"])
        if reduction.kind == "sum_over":
            factor = factor * count if isinstance(count, int) else 0
        return (reduction, count) if math.isclose(factor, 1, rel_tol=1e-6) else None

    def less_square(self, value: Value) -> tuple[Value, Value | None]:
        """(a, b) where `value` is a - b * b, perhaps kept from falling below 0."""
        floor = made_by(value, "relu")
        difference = made_by(floor.inputs[0] if floor else value, "sub")
        square = difference and made_by(difference.inputs[1], "pow", "mul")
        if not difference or not square or not _squares(square):
            return value, None
        self.parts += filter(None, [floor, difference, square])
        return difference.inputs[0], square.inputs[0]

    def is_mean(self, value: Value, x: Value, width: Extent) -> bool:
        """Whether `value` holds the mean of each row of x."""
        found = self.mean(value)
        if not found or found[1] != width or not _over_rows(found[0]):
            return False
        return self.uncast(found[0].inputs[0]).same_elements(x)

    def centres(self, x: Value, mean: Value, width: Extent) -> bool:
        return _per_row(mean, width) and self.is_mean(mean.root, x, width)

    def uncentred(self, value: Value, width: Extent) -> Value | None:
        """The x of which `value` is x - mean(x)."""
        difference = self.take(value, "sub")
        x = difference and self.uncast(difference.inputs[0])
        return x if x and difference and self.centres(x, difference.inputs[1], width) else None


@dataclass(frozen=True)
class _Form:
    """(x - mean) * statistic * scale + bias, or a division by the statistic."""

    parts: tuple[Operation, ...]
    x: Value
    statistic: Value
    power: float  # of the variance, that the statistic has to be
    mean: Value | None = None  # if x is not centred already
    affine: tuple[Value, ...] = ()


def _squares(operation: Operation) -> bool:
    base, other = operation.inputs
    return other.scalar == 2 if operation.kind == "pow" else base.same_elements(other)


def _over_rows(reduction: Operation) -> bool:
    axes, shape = reduction.attributes["axes"], reduction.inputs[0].shape
    return all(axis in axes or shape[axis] == 1 for axis in range(min(axes, default=0), len(shape)))


def _per_row(statistic: Value, width: Extent) -> bool:
    """Whether each row of `width` elements meets its own element of the statistic."""
    rows, layout = exact_div(statistic.size, width), statistic.layout
    if rows != statistic.root.size:
        return False
    return layout.offset == 0 and layout.flat == merged([(statistic.root.size, 1), (width, 0)])


def _products(outer: Operation) -> Iterator[tuple[Value, _Form]]:
    """Each way to see a product as x * factor, with that factor."""
    for x, factor in outer.orders():
        yield factor, _Form((outer,), x, factor, -0.5)
        inner = made_by(factor, "mul")
        for statistic, scale in inner.orders() if inner else ():
            if inner and scale.root.load:
                yield factor, _Form((outer, inner), x, statistic, -0.5, affine=(scale,))


def _distributed(total: Operation) -> Iterator[_Form]:
    """x * factor + (bias - mean * factor)"""
    for left, right in total.orders():
        outer, shift = made_by(left, "mul"), made_by(right, "sub")
        moved = shift and made_by(shift.inputs[1], "mul")
        if not (outer and shift and moved and shift.inputs[0].root.load):
            continue
        for factor, form in _products(outer):
            for mean, same in moved.orders():
                if form.affine and same.same_elements(factor):
                    parts = (*form.parts, moved, shift, total)
                    affine = (*form.affine, shift.inputs[0])
                    yield replace(form, parts=parts, mean=mean, affine=affine)


def _forms(last: Operation) -> Iterator[_Form]:
    if last.kind == "div":
        yield _Form((last,), last.inputs[0], last.inputs[1], 0.5)
    elif last.kind == "mul":
        yield from (form for _, form in _products(last))
    elif last.kind == "add":
        yield from _distributed(last)


def _read(last: Operation, form: _Form) -> Spelling | Lookalike | None:
    matcher = _Matcher()
    shifted = matcher.power(form.statistic.root, form.power)
    if shifted is None:
        return None
    variance, epsilon = matcher.plus_number(shifted)
    variance, subtracted = matcher.less_square(variance)
    found = matcher.mean(variance)
    square = found and matcher.take(found[0].inputs[0], "pow", "mul")
    if not found or not square:
        return None
    reduction, width = found
    if not _squares(square):
        return Lookalike("norm", square, "the exponent is not 2") if square.kind == "pow" else None
    if not _over_rows(reduction):
        axes = reduction.attributes["axes"]
        return Lookalike("norm", reduction, f"the mean is over axes {axes}, not the last ones")
    if not _per_row(form.statistic, width):
        return Lookalike("norm", last, "a row is not divided by its own standard deviation or RMS")

    d, base = matcher.uncast(form.x), matcher.uncast(square.inputs[0])
    centring = _Matcher()
    if form.mean:
        x = d if centring.centres(d, form.mean, width) else None
    else:
        x = centring.uncentred(d, width)
    if subtracted:
        again = base if centring.is_mean(subtracted, base, width) else None
    else:
        again = centring.uncentred(base, width)
    centred = bool(x and again and x.same_elements(again))
    if not centred and (form.mean or subtracted or not d.same_elements(base)):
        return None
    operands = [v.reshaped(last.result.shape) for v in (x if x and centred else d, *form.affine)]
    parts = [*form.parts, *matcher.parts, *(centring.parts if centred else ())]
    attributes = {"centred": centred, "width": width, "epsilon": epsilon}
    inputs = tuple(filter(None, operands))
    return Spelling("norm", inputs, parts, attributes) if all(operands) else None


def read(graph: SemanticGraph, last: Operation) -> Spelling | Lookalike | None:
    forms = _forms(last) if last.result.dtype in FLOATS else ()
    return next(filter(None, (_read(last, form) for form in forms if form.x.scalar is None)), None)
