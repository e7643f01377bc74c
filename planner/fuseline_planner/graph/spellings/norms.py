"""The core of a decomposed LayerNorm or RMSNorm: d / sqrt(mean(d * d) + epsilon)."""

import math

from fuseline_kernels.extents import Extent, exact_div, product
from fuseline_planner.graph.layout import merged
from fuseline_planner.graph.semantic import Lookalike, SemanticGraph
from fuseline_planner.graph.spellings.raising import Spelling
from fuseline_planner.graph.values import FLOATS, Operation, Value, made_by, scaled


class _Reading:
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

    def uncentred(self, value: Value, width: Extent) -> Value | None:
        """The x of which `value` is x - mean(x)."""
        difference = made_by(value, "sub")
        if difference is None or not _per_row(difference.inputs[1], width):
            return None
        inner = _Reading()
        x, found = inner.uncast(difference.inputs[0]), inner.mean(difference.inputs[1].root)
        if not found or found[1] != width or not _over_rows(found[0]):
            return None
        if not inner.uncast(found[0].inputs[0]).same_elements(x):
            return None
        self.parts += [difference, *inner.parts]
        return x


def _over_rows(reduction: Operation) -> bool:
    axes, shape = reduction.attributes["axes"], reduction.inputs[0].shape
    return all(axis in axes or shape[axis] == 1 for axis in range(min(axes, default=0), len(shape)))


def _per_row(statistic: Value, width: Extent) -> bool:
    """Whether each row of `width` elements meets its own element of the statistic."""
    rows, layout = exact_div(statistic.size, width), statistic.layout
    if rows != statistic.root.size:
        return False
    return layout.offset == 0 and layout.flat == merged([(statistic.root.size, 1), (width, 0)])


def _read(last: Operation, d: Value, divisor: Value, power: float) -> Spelling | Lookalike | None:
    reading = _Reading()
    shifted = reading.power(divisor.root, power)
    if shifted is None:
        return None
    variance, epsilon = reading.plus_number(shifted)
    found = reading.mean(variance)
    square = found and reading.take(found[0].inputs[0], "pow", "mul")
    if not found or not square:
        return None
    (reduction, width), (base, other) = found, square.inputs
    if square.kind == "mul" and not base.same_elements(other):
        return None
    if square.kind == "pow" and other.scalar != 2:
        return Lookalike("norm", square, "the exponent is not 2")
    if not _over_rows(reduction):
        axes = reduction.attributes["axes"]
        return Lookalike("norm", reduction, f"the mean is over axes {axes}, not the last ones")
    if not _per_row(divisor, width):
        return Lookalike("norm", last, "a row is not divided by its own statistic")

    d, base = reading.uncast(d), reading.uncast(base)
    centring = _Reading()
    x, again = centring.uncentred(d, width), centring.uncentred(base, width)
    centred = bool(x and again and x.same_elements(again))
    if not centred and not d.same_elements(base):
        return None
    shaped = (x if x and centred else d).reshaped(last.result.shape)
    parts = [last, *reading.parts, *(centring.parts if centred else ())]
    attributes = {"centred": centred, "width": width, "epsilon": epsilon}
    return shaped and Spelling("norm", (shaped,), parts, attributes)


def read(graph: SemanticGraph, last: Operation) -> Spelling | Lookalike | None:
    if last.kind not in ("div", "mul") or last.result.dtype not in FLOATS:
        return None
    orders = last.orders() if last.kind == "mul" else last.orders()[:1]
    power = -0.5 if last.kind == "mul" else 0.5
    found = (_read(last, d, divisor, power) for d, divisor in orders if d.scalar is None)
    return next(filter(None, found), None)
