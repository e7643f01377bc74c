"""Tells a client that its request reaches past one of the model's tables, and with which input."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fuseline_kernels.tensors import Array
from fuseline_planner.contract.errors import InvalidInput
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Feeds, Placement, Session

if TYPE_CHECKING:
    from fuseline_service.worker.lookups import Lookup

_TO_THE_END = 2**31 - 1  # exporters write an open end as the largest integer of its type


class PastTheTable(InvalidInput):
    def __init__(self, message: str, rows: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.rows = rows  # of the request, that are at fault; none if its length is


class Tables:
    """Computes the indices of a model's look-ups alone, which needs none of its weights."""

    def __init__(self, model: Path) -> None:
        from fuseline_service.worker.lookups import find_lookups  # late: onnx is slow to import

        self._lookups, probes = find_lookups(model)
        self._probes = None
        if self._lookups:
            with suppress(SessionFailure):  # the model's own errors are then all there is to tell
                self._probes = Session(probes, Placement(threads=1).literal())

    def check(self, inputs: Feeds, *, failed: bool) -> None:
        """Raises `PastTheTable`. A slice past the end is blamed only if the run failed."""
        if self._probes is None:
            return
        try:
            read = self._probes.input_shapes.keys() & inputs.keys()
            places = self._probes.run({name: inputs[name] for name in read})
        except SessionFailure:
            return  # something else is wrong, which the model itself will tell
        for lookup in self._lookups:
            if not lookup.clamps:
                _check_indices(lookup, places[lookup.probe], inputs)
            elif failed:
                for end, rows in zip(places[lookup.probe].flat, lookup.rows, strict=False):
                    if rows < end < _TO_THE_END:
                        raise _too_long(lookup, inputs, int(end), rows)


def _check_indices(lookup: "Lookup", indices: Array, inputs: Feeds) -> None:
    (rows,) = lookup.rows
    outside = indices[(indices >= rows) | (indices < -rows)]
    if not outside.size:
        return
    if lookup.by_position:
        raise _too_long(lookup, inputs, int(np.abs(outside).max()) + 1, rows)
    table = f"a table of {rows} rows, which takes 0 to {rows - 1}"
    for name in lookup.inputs:
        if (found := np.argwhere(np.isin(np.atleast_1d(inputs[name]), outside))).size:
            value = np.atleast_1d(inputs[name])[tuple(found[0])]
            raise PastTheTable(
                f"input {name!r} holds {value} at {found[0].tolist()}, but it indexes {table}",
                np.unique(found[:, 0]).tolist(),
            )
    names = " or ".join(map(repr, lookup.inputs))
    raise PastTheTable(f"input {names} leads to the index {outside[0]}, outside {table}")


def _too_long(lookup: "Lookup", inputs: Feeds, needed: int, rows: int) -> PastTheTable:
    shapes = " with ".join(f"{n!r} of shape {list(inputs[n].shape)}" for n in lookup.inputs)
    return PastTheTable(
        f"input {shapes} is too long: it needs {needed} positions, but the model's position table"
        f" has {rows}; truncate it"
    )
