"""Integers that are known only at run time: lengths, strides, grids and workspace sizes.

An extent is a polynomial over atoms, kept in one canonical form, so `==` means "equal for all
sizes". An atom is a symbol, which is never negative, or a division, minimum or maximum.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, cast

Function: TypeAlias = Literal["div", "min", "max"]


@dataclass(frozen=True, order=True)
class Atom:
    kind: Literal["symbol"] | Function
    text: str
    operands: tuple[Extent, ...] = field(default=(), compare=False)


Monomial: TypeAlias = tuple[Atom, ...]


@dataclass(frozen=True)
class Symbolic:
    """An extent that is not a constant. Terms are (monomial, coefficient), highest first."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Extent) -> Extent:
        return _collect([*self.terms, *terms(other)]) if other else self

    def __mul__(self, other: Extent) -> Extent:
        if other and not isinstance(other, Symbolic):  # the terms keep their order
            return Symbolic(tuple([(monomial, n * other) for monomial, n in self.terms]))
        if len(self.terms) == len(terms(other)) == 1:
            ((a, m),), ((b, n),) = self.terms, terms(other)
            return Symbolic(((tuple(sorted(a + b)), m * n),))
        return _collect(
            (tuple(sorted(a + b)), m * n) for a, m in self.terms for b, n in terms(other)
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return self + -other

    def __rsub__(self, other: Extent) -> Extent:
        return -self + other

    def __repr__(self) -> str:
        def spell(monomial: Monomial, factor: int) -> str:
            shown = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
            return "-" * (factor < 0) + "*".join([*shown, *(atom.text for atom in monomial)])

        return " + ".join(spell(*term) for term in self.terms).replace("+ -", "- ")


Extent: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Extent, ...]


def terms(extent: Extent) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(extent, Symbolic):
        return extent.terms
    return (((), extent),) if extent else ()


def _collect(parts: Iterable[tuple[Monomial, int]]) -> Extent:
    sums: dict[Monomial, int] = {}
    for monomial, factor in parts:
        sums[monomial] = sums.get(monomial, 0) + factor
    kept = [term for term in sums.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return sums.get((), 0)
    return Symbolic(tuple(sorted(kept, key=lambda term: (len(term[0]), term[0]), reverse=True)))


def _of(atom: Atom) -> Symbolic:
    return Symbolic((((atom,), 1),))


def _call(function: Function, a: Extent, b: Extent) -> Symbolic:
    return _of(Atom(function, f"{function}({a}, {b})", (a, b)))


def symbol(name: str) -> Symbolic:
    return _of(Atom("symbol", name))


def symbol_name(extent: Extent) -> str | None:
    """The name, if the extent is one bare symbol."""
    match terms(extent):
        case (((Atom("symbol", name),), 1),):
            return name
    return None


def atoms_in(*extents: Extent) -> set[Atom]:
    """All atoms of the extents, including those nested in other atoms."""
    found = {atom for extent in extents for monomial, _ in terms(extent) for atom in monomial}
    return found.union(*(atoms_in(*atom.operands) for atom in found if atom.operands))


def symbols(*extents: Extent) -> set[str]:
    return {atom.text for atom in atoms_in(*extents) if atom.kind == "symbol"}


def product(extents: Iterable[Extent]) -> Extent:
    return math.prod(cast("Iterable[int]", extents))


def _without(monomial: Monomial, atoms: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in atoms:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def exact_div(dividend: Extent, divisor: Extent) -> Extent | None:
    """The quotient, if the division leaves no remainder whatever the sizes are."""
    if divisor == 0:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    lead, lead_factor = terms(divisor)[0]
    quotient: Extent = 0
    while dividend != 0:
        monomial, factor = terms(dividend)[0]
        if factor % lead_factor or (rest := _without(monomial, lead)) is None:
            return None
        step = Symbolic(((rest, factor // lead_factor),)) if rest else factor // lead_factor
        if len(terms(dividend)) == len(terms(divisor)) == 1:
            return quotient + step
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def floor_div(dividend: Extent, divisor: Extent) -> Extent:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    if isinstance(divisor, int) and divisor > 0:
        whole = _collect((monomial, n // divisor) for monomial, n in terms(dividend))
        rest = dividend - whole * divisor
        return whole if isinstance(rest, int) else whole + _call("div", rest, divisor)
    exact = exact_div(dividend, divisor)
    return _call("div", dividend, divisor) if exact is None else exact


def ceil_div(dividend: Extent, divisor: Extent) -> Extent:
    return floor_div(dividend + divisor - 1, divisor)


def sides(extent: Extent) -> tuple[Extent, Extent]:
    """(a, b) with a - b equal to the extent, and no minus sign in either."""
    gains = _collect(term for term in terms(extent) if term[1] > 0)
    return gains, gains - extent


def never_negative(extent: Extent) -> bool:
    """True only if the extent is provably at least 0 for all sizes."""

    def holds(atom: Atom) -> bool:
        return (any if atom.kind == "max" else all)(map(never_negative, atom.operands))

    return all(factor > 0 and all(map(holds, monomial)) for monomial, factor in terms(extent))


def minimum(a: Extent, b: Extent) -> Extent:
    if never_negative(a - b):
        return b
    return a if never_negative(b - a) else _call("min", *sorted((a, b), key=str))


def maximum(a: Extent, b: Extent) -> Extent:
    if never_negative(a - b):
        return a
    return b if never_negative(b - a) else _call("max", *sorted((a, b), key=str))


_FUNCTIONS: dict[str, Callable[[Extent, Extent], Extent]] = {
    "div": floor_div,
    "min": minimum,
    "max": maximum,
}


def substitute(extent: Extent, sizes: Mapping[str, Extent]) -> Extent:
    def value(atom: Atom) -> Extent:
        if atom.kind == "symbol":
            return sizes.get(atom.text, _of(atom))
        return _FUNCTIONS[atom.kind](*(substitute(operand, sizes) for operand in atom.operands))

    if isinstance(extent, int):
        return extent
    return sum(factor * product(map(value, monomial)) for monomial, factor in extent.terms)


def evaluate(extent: Extent, sizes: Mapping[str, int]) -> int:
    result = substitute(extent, sizes)
    if isinstance(result, Symbolic):
        raise KeyError(f"no size is given for {result}")
    return result


@dataclass(frozen=True)
class Guard:
    """A condition on a request's sizes; `meaning` is what its error says was expected."""

    left: Extent
    relation: Literal["==", "<="]
    right: Extent
    meaning: str = field(default="", compare=False)

    def holds(self, sizes: Mapping[str, int]) -> bool:
        compare = operator.eq if self.relation == "==" else operator.le
        return bool(compare(evaluate(self.left, sizes), evaluate(self.right, sizes)))

    def __str__(self) -> str:
        return self.meaning or f"{self.left} {self.relation} {self.right}"
