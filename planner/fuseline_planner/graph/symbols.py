"""The symbols of a graph, and what capture assumes about them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from fuseline_kernels.extents import (
    Atom,
    Extent,
    Guard,
    Shape,
    atoms_in,
    exact_div,
    floor_div,
    never_negative,
    sides,
    substitute,
    symbol,
    symbol_name,
    symbols,
    terms,
)

SHORT_AXIS = 8  # a request may be expected to reach this length, and no more


class Unreadable(Exception):
    """A rule can't tell what its node does here, so the node is opaque."""


def is_usual(slack: Extent) -> bool:
    """Whether ordinary requests leave this at 0 or more, as they do 512 - seq but not seq - 512."""
    varying = [(atoms, factor) for atoms, factor in terms(slack) if atoms]
    signs = {factor > 0 for _, factor in varying}
    if len(signs) != 1 or any(atom.kind != "symbol" for atoms, _ in varying for atom in atoms):
        return not (varying and never_negative(-slack))
    size = SHORT_AXIS if signs == {True} else 2
    return never_negative(substitute(slack, dict.fromkeys(symbols(slack), size)))


@dataclass(frozen=True)
class Constraints:
    """What one reading of a graph leaves for the next."""

    replacements: Mapping[str, Extent] = field(default_factory=dict)  # symbols found to be equal
    clamps: frozenset[Atom] = frozenset()  # minima and maxima that had to equal something else


class Symbols:
    """Assumptions are made about the inputs' axes only, which a request's sender can see."""

    def __init__(self, constraints: Constraints) -> None:
        self.replacements, self._clamps = constraints.replacements, constraints.clamps
        self.witnesses: dict[str, tuple[ir.Value, int]] = {}
        self.assumptions: dict[Guard, None] = {}
        self._declared: set[str] = set()

    def declared(self, value: ir.Value) -> Shape:
        assert value.shape is not None
        shape: list[Extent] = []
        for axis, extent in enumerate(value.shape):
            if isinstance(extent, int) and extent >= 0:
                shape.append(extent)
                continue
            given = None if isinstance(extent, int) else extent.value
            name = given if given and given != "?" else f"{value.name}[{axis}]"
            shape.append(self.replacements.get(name, symbol(name)))
            if name not in self.replacements:
                self._declared.add(name)
                self.witnesses.setdefault(name, (value, axis))
        return tuple(shape)

    def fresh(self, value: ir.Value, axis: int) -> Extent:
        """An extent that only running the model can tell."""
        name = f"?{len(self.witnesses)}"
        while name in self.witnesses or name in self.replacements:
            name += "'"
        self.witnesses[name] = (value, axis)
        return symbol(name)

    def assume(self, left: Extent, relation: Literal["==", "<="], right: Extent) -> None:
        if left == right or (relation == "<=" and never_negative(right - left)):
            return
        if not self.can_assume(right - left) or never_negative(left - right - 1):
            raise Unreadable
        right, left = sides(right - left)
        if (left, relation) == (1, "<=") and len(parts := terms(right)) == 1:
            atoms, _ = parts[0]
            if all(atom.kind == "symbol" for atom in atoms):  # no factor is 0
                self.assumptions.update({Guard(1, "<=", symbol(a.text)): None for a in atoms})
                return
        for factor in map(symbol, symbols(left) & symbols(right) if relation == "==" else ()):
            # Equal products of sizes: a shared factor says nothing, and would hide the rest.
            if (a := exact_div(left, factor)) and (b := exact_div(right, factor)):
                left, right = a, b
        shared = math.gcd(*(factor for _, factor in (*terms(left), *terms(right))))
        guard = Guard(floor_div(left, shared), relation, floor_div(right, shared))
        self.assumptions[guard] = None

    def expect(self, low: Extent, high: Extent) -> None:
        """Assumes low <= high, which the model does not need, only if usual requests meet it."""
        if not is_usual(high - low):
            raise Unreadable
        self.assume(low, "<=", high)

    def settled(self, extent: Extent) -> Extent:
        """Replaces a min or max that must equal another extent by its usual result."""
        match terms(extent):
            case (((clamp,), 1),) if clamp in self._clamps:
                for low, high in (clamp.operands, clamp.operands[::-1]):
                    if self.can_assume(high - low) and is_usual(high - low):
                        self.assume(low, "<=", high)
                        return low if clamp.kind == "min" else high
        return extent

    def can_assume(self, *extents: Extent) -> bool:
        named = symbols(*extents)
        return bool(named) and named <= self._declared

    def common(self, a: Extent, b: Extent) -> Extent:
        """What two extents broadcast to."""
        if a == 1 or b == 1:
            return b if a == 1 else a
        self.assume(a, "==", b)
        return b if isinstance(b, int) else a

    def broadcast(self, *shapes: Shape) -> Shape:
        result: list[Extent] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis in range(-len(shape), 0):
                result[axis] = self.common(result[axis], shape[axis])
        return tuple(result)

    def constraints(self) -> Constraints:
        equal = (guard.left - guard.right for guard in self.assumptions if guard.relation == "==")
        clamps = {atom for atom in atoms_in(*equal) if atom.kind in ("min", "max")}
        return Constraints(self._solved(), self._clamps | clamps)

    def _solved(self) -> dict[str, Extent]:
        """The replacements, and one more for each assumed equality that defines a symbol."""
        solved = dict(self.replacements)
        for guard in self.assumptions:
            left, right = substitute(guard.left, solved), substitute(guard.right, solved)
            is_equality = guard.relation == "==" or self._spans_cache(left, right)
            for bare, other in ((right, left), (left, right)):
                name = symbol_name(bare)
                if is_equality and name and name not in symbols(other):
                    solved = {key: substitute(old, {name: other}) for key, old in solved.items()}
                    solved[name] = other
                    break
        return solved

    def _spans_cache(self, used: Extent, length: Extent) -> bool:
        """Whether these are `past + tokens` and the length of the mask that is cut down to that.

        The model would take a longer mask too, but no one sends one.
        """
        source, axis = self.witnesses.get(symbol_name(length) or "", (None, 0))
        is_mask = source is not None and axis == 1 and len(source.shape or ()) == 2
        return is_mask and len(symbols(used)) == 2 and used == sum(map(symbol, symbols(used)))

    def forget(self, assumptions: dict[Guard, None], witnesses: int) -> None:
        """Returns to an earlier state, when a rule gives up."""
        self.assumptions = assumptions
        while len(self.witnesses) > witnesses:
            self.witnesses.popitem()
