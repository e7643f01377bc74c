"""Evaluates guards at many sizes at once."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fuseline_kernels.extents import Atom, Extent, Guard, terms
from fuseline_kernels.tensors import Array

_FUNCTIONS = {"div": np.floor_divide, "min": np.minimum, "max": np.maximum}


def holding(guards: Iterable[Guard], sizes: Mapping[str, Array | int]) -> Array:
    """Where all the guards hold. The sizes broadcast against each other."""
    known: dict[Atom, Any] = {Atom("symbol", name): np.int64(n) for name, n in sizes.items()}

    def atom(part: Atom) -> Any:
        if part not in known:
            known[part] = _FUNCTIONS[part.kind](*map(extent, part.operands))
        return known[part]

    def extent(whole: Extent) -> Any:
        return sum(factor * math.prod(map(atom, atoms)) for atoms, factor in terms(whole))

    held = np.ones(np.broadcast_shapes(*map(np.shape, sizes.values())), bool)
    with np.errstate(all="ignore"):
        for guard in guards:
            left, right = extent(guard.left), extent(guard.right)
            held &= left == right if guard.relation == "==" else left <= right
    return held
