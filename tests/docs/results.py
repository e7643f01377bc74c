"""Compares what a command printed with what its page shows."""

import re
from decimal import Decimal

_NUMBER = r"-?\d+(?:\.(?!\.\.)\d*)?(?:e[-+]?\d+)?"
_PIECE = re.compile(rf"(?P<gap>\.\.\.)|(?P<number>{_NUMBER})|[A-Za-z_]\w*|\S")


def agrees(printed, shown, *, compare_numbers=True):
    """Spacing is free, and `...` stands for anything. A decimal may be off by one in the last
    place that is shown, since a value near a half rounds either way."""
    pattern, numbers = [], []
    for piece in _PIECE.finditer(shown):
        if piece["number"]:
            pattern.append(rf"(?<![\d.])((?>{_NUMBER}))")
            numbers.append(piece[0])
        else:
            pattern.append(".*?" if piece["gap"] else re.escape(piece[0]))
    found = re.fullmatch(r"\s*+".join(pattern), printed.strip(), re.DOTALL)
    return bool(found) and (not compare_numbers or all(map(_near, found.groups(), numbers)))


def _near(printed, shown):
    places = re.fullmatch(r"-?\d+\.(\d*)", shown)
    # NumPy prints 1.0 as "1.", which still stands for one place.
    slack = Decimal(10) ** -max(len(places[1]), 1) if places else 0
    return abs(Decimal(printed) - Decimal(shown)) <= slack
