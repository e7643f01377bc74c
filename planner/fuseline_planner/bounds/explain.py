"""Says what is wrong with a request's sizes, in terms of its inputs and their axes."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fuseline_kernels.extents import (
    Extent,
    Guard,
    atoms_in,
    evaluate,
    symbol_name,
    symbols,
    terms,
)
from fuseline_planner.bounds.scanning import holding
from fuseline_planner.contract.bounds import Bounds, SizeRange, SizeRules
from fuseline_planner.contract.errors import quoted

# Exporters make up names such as `unk__12` and `s77`, which tell a client less than a number does.
_TELLING_NAME = re.compile(r"[A-Za-z][A-Za-z_]{0,63}")
_SEARCHED = 4096  # sizes on each side of a request's own


def explain_sizes(bounds: Bounds, shapes: Mapping[str, Sequence[int]]) -> str:
    """Why the source model, or else the planned one, can't take these shapes; "" if both can."""
    sizes = bounds.sizes({name: tuple(shape) for name, shape in shapes.items()})
    reasons = [*_unequal_axes(bounds, shapes), *_Reasons(bounds, bounds.required, sizes)]
    if not reasons:
        assumed = _Reasons(bounds, bounds.assumed, sizes)
        reasons = [f"by the plan's assumptions, {reason}" for reason in assumed]
    return "; ".join(dict.fromkeys(reasons))


def _unequal_axes(bounds: Bounds, shapes: Mapping[str, Sequence[int]]) -> Iterator[str]:
    first: dict[str, tuple[str, int]] = {}
    for name, shape in shapes.items():
        if len(declared := bounds.axis_names.get(name, ())) != len(shape):
            continue
        for axis, size in zip(declared, shape, strict=True):
            other, other_size = first.setdefault(axis, (name, size)) if axis else (name, size)
            if size != other_size:
                yield f"axis {quoted(axis)} is {other_size} in {other} but {size} in {name}"


def _listed(items: Sequence[object], word: str = "and") -> str:
    *head, last = map(str, items)
    return f"{', '.join(head)} {word} {last}" if head else last


class _Reasons:
    def __init__(self, bounds: Bounds, rules: SizeRules, sizes: Mapping[str, int]) -> None:
        self._bounds, self._sizes = bounds, sizes
        self._ranges = {name: own for name, own in rules.ranges.items() if name in sizes}
        self._others = [g for g in rules.others if symbols(g.left, g.right) <= sizes.keys()]

    def __iter__(self) -> Iterator[str]:
        outside = [name for name, own in self._ranges.items() if not own.holds(self._sizes[name])]
        yield from map(self._outside, outside)
        for guard in self._others:
            if holding([guard], self._sizes) or symbols(guard.left, guard.right) & {*outside}:
                continue
            plain = all(atom.kind == "symbol" for atom in atoms_in(guard.left, guard.right))
            yield self._relation(guard) if plain else self._nearest(guard)

    def _input(self, name: str) -> str:
        return quoted(self._bounds.symbols[name].input)

    def _axis(self, name: str) -> str:
        source, axis = self._bounds.symbols[name]
        declared = self._bounds.axis_names[source][axis] or ""
        return declared if _TELLING_NAME.fullmatch(declared) else f"axis {axis}"

    def _outside(self, name: str) -> str:
        own, size = self._ranges[name], self._sizes[name]
        source, axis = self._input(name), self._axis(name)
        if own.least == own.most:
            return f"{source} must have {own.least} along {axis}, not {size}"
        if own.most is not None and size > own.most:
            return f"{source} may have at most {own.most} along {axis}, not {size}"
        if size % own.period in own.remainders:
            return f"{source} needs at least {own.least} along {axis}, not {size}"
        alike = [n for n in self._ranges if (self._input(n), self._ranges[n]) == (source, own)]
        alike.sort(key=self._bounds.symbols.__getitem__)
        faults = [
            f"{self._axis(n)} is {self._sizes[n]}{self._advice(n)}"
            for n in alike
            if self._sizes[n] % own.period not in own.remainders
        ]
        if rule := _periodic(own, plural=len(alike) > 1):
            axes = _listed([*map(self._axis, alike)])
            return f"in {source}, {axes} must be {rule}, but {_listed(faults)}"
        return f"the model can't take {source} where {_listed(faults)}"

    def _spelled(self, extent: Extent) -> str:
        def term(names: list[str], factor: int) -> str:
            shown = [str(factor)] if factor != 1 or not names else []
            return " * ".join([*shown, *map(self._term, names)])

        parts = (term([atom.text for atom in atoms], factor) for atoms, factor in terms(extent))
        return " + ".join(sorted(parts, key=lambda part: (part.isdigit(), part))) or "0"

    def _term(self, name: str) -> str:
        axis = self._axis(name)
        return f"{axis} of {self._input(name)}" if axis.startswith("axis ") else axis

    def _relation(self, guard: Guard) -> str:
        subject, other = guard.left, guard.right
        turned = isinstance(subject, int) or bool(symbol_name(other) and not symbol_name(subject))
        if turned:
            subject, other = other, subject
        found, wanted = (evaluate(side, self._sizes) for side in (subject, other))
        said = self._spelled(subject)
        if name := symbol_name(subject):
            said = f"axis {self._bounds.symbols[name].axis} of {self._input(name)}"
        if guard.relation == "==" and 1 in (found, wanted) and not isinstance(other, int):
            # The model may broadcast it, so this is no rule.
            return f"{said} is {found}, but {self._spelled(other)} is {wanted}"
        verb = "equal" if guard.relation == "==" else "be at least" if turned else "be at most"
        value = "" if isinstance(other, int) else f", which is {wanted}"
        return f"{said} must {verb} {self._spelled(other)}{value}, not {found}"

    def _nearest(self, guard: Guard) -> str:
        names = sorted(symbols(guard.left, guard.right), key=self._bounds.symbols.__getitem__)
        given = [
            f"{self._sizes[n]} along {self._axis(n)} of {self._input(n)}{self._advice(n)}"
            for n in names
        ]
        return f"the model can't take {' with '.join(given)}"

    def _advice(self, name: str) -> str:
        """The nearest sizes on either side that work, with the other axes as they are."""
        size = self._sizes[name]
        near = size + np.arange(max(1 - size, -_SEARCHED), _SEARCHED)
        guards = [guard for guard in self._others if name in symbols(guard.left, guard.right)]
        own = self._ranges.get(name, SizeRange())
        held = holding(guards, {**self._sizes, name: near})
        good = [n for n in near[held].tolist() if own.holds(n)]
        nearest = [n for n in good if n < size][-1:] + [n for n in good if n > size][:1]
        return f" ({_listed(nearest, 'or')} would do)" if nearest else ""


def _periodic(sizes: SizeRange, *, plural: bool) -> str | None:
    """The words for remainders that follow each other without a gap."""
    period, remainders = sizes.period, sizes.remainders
    multiple = f"multiples of {period}" if plural else f"a multiple of {period}"
    starts = [n for n in remainders if (n - 1) % period not in remainders]
    if len(starts) != 1:
        return None
    low, high = starts[0], starts[0] + len(remainders) - 1
    if high == 0:
        return multiple
    if high == period:
        return f"{multiple}, or up to {period - low} less"
    if low == 0:
        return f"{multiple}, or up to {high} more"
    if high > period:
        return f"{multiple}, or up to {period - low} less or {high - period} more"
    return f"{low if low == high else f'{low} to {high}'} more than {multiple}"
