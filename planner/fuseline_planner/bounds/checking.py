"""Tells a client that its request reaches past one of the model's tables, and with which input."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from fuseline_kernels.extents import evaluate
from fuseline_kernels.tensors import Array
from fuseline_planner.bounds.explain import explain_sizes
from fuseline_planner.bounds.indices import compute_indices, elements_read
from fuseline_planner.contract.bounds import Bounds, IndexBound, LengthBound
from fuseline_planner.contract.errors import InvalidInput
from fuseline_planner.runtime.sessions import Feeds


class PastTheTable(InvalidInput):
    def __init__(self, message: str, rows: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.rows = rows  # of the request, that are at fault; none if its length is


def check_tables(bounds: Bounds, inputs: Feeds, *, failed: bool) -> None:
    """Raises `PastTheTable`. A slice past the end is blamed only if the run failed."""
    bounds = bounds.for_request(inputs)
    shapes = {name: np.shape(array) for name, array in inputs.items()}
    sizes = bounds.sizes(shapes)
    for table in bounds.indices:
        indices = compute_indices(table.steps, inputs, sizes)
        if indices is None or indices.dtype.kind not in "iu":
            continue
        with suppress(KeyError, ZeroDivisionError):
            rows = evaluate(table.rows, sizes)
            outside = indices[(indices >= rows) | (indices < -rows)]
            # Sizes that break the plan's rules may give a table other rows than the plan expects.
            if outside.size and (isinstance(table.rows, int) or not explain_sizes(bounds, shapes)):
                raise _outside(table, rows, outside, inputs, sizes)
    for length in bounds.lengths:
        # Without a size that it needs, something else is wrong, which the model itself will tell.
        with suppress(KeyError, ZeroDivisionError):
            needed = evaluate(length.needed, sizes)
            if needed > length.rows and (failed or not length.clamps):
                raise _too_long(length, inputs, needed)


def _outside(
    bound: IndexBound, rows: int, outside: Array, inputs: Feeds, sizes: Mapping[str, int]
) -> PastTheTable:
    if bound.counts:
        return _too_long(bound, inputs, int(np.abs(outside).max()) + 1)
    table = f"a table of {rows} rows, which takes 0 to {rows - 1}"
    for name in bound.inputs:
        elements = np.atleast_1d(inputs[name])
        read = elements_read(bound.steps, elements.shape, sizes)
        if (found := np.argwhere(np.isin(elements, outside) & read)).size:
            value = elements[tuple(found[0])]
            return PastTheTable(
                f"input {name!r} holds {value} at {found[0].tolist()}, but it indexes {table}",
                np.unique(found[:, 0]).tolist(),
            )
    names = " or ".join(map(repr, bound.inputs))
    return PastTheTable(f"input {names} leads to the index {outside[0]}, outside {table}")


def _too_long(bound: IndexBound | LengthBound, inputs: Feeds, needed: int) -> PastTheTable:
    shapes = " with ".join(f"{n!r} of shape {list(inputs[n].shape)}" for n in bound.inputs)
    return PastTheTable(
        f"input {shapes} is too long: it needs {needed} positions, but the model's position table"
        f" has {bound.rows}; truncate it"
    )
