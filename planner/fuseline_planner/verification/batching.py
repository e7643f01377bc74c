"""Runs the built model, to confirm what the graph shows about its rows and its padding."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fuseline_planner.contract.batching import Batching, Padding
from fuseline_planner.contract.errors import OutOfMemory, Terminated
from fuseline_planner.independence.analysis import Independence
from fuseline_planner.probes.model_inputs import shapes_of
from fuseline_planner.probes.requests import RequestGenerator, TimedRun, timed_run
from fuseline_planner.probes.sizes import Scale
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Feeds, Outputs, Placement, Session
from fuseline_planner.verification.compare import output_errors
from fuseline_planner.verification.workbench import Workbench

_SCALE = Scale(2, 13)
_APPENDED = 5


def confirmed(
    independence: Independence,
    bench: Workbench,
    path: Path,
    placement: Placement,
    samples: Sequence[Feeds],
) -> Independence:
    if not independence.batching.enabled:
        return independence
    session = Session(path, placement, our_kernels=True)
    try:
        doubt = _doubt(session, request := _request(session, bench, samples), bench.tolerance)
    except (SessionFailure, OutOfMemory, Terminated) as failure:
        request, doubt = None, f"a probe of that failed ({failure})"
    if doubt or request is None:
        reason = f"the graph shows its rows to be independent, but {doubt}"
        return replace(independence, batching=Batching(enabled=False, reason=reason))
    padding = independence.padding
    if (
        padding
        and padding.extensible
        and not _extends(session, request.feeds, padding, bench.tolerance)
    ):
        padding = padding.model_copy(update={"extensible": False})
    reason = f"{independence.batching.reason}, and a probe confirms it"
    return replace(independence, batching=Batching(enabled=True, reason=reason), padding=padding)


def _request(session: Session, bench: Workbench, samples: Sequence[Feeds]) -> TimedRun | None:
    """One with several rows that differ: made up, or else the client's."""
    made = RequestGenerator(bench.graph, bench.sizer, session).near(_SCALE)
    if made and _rows(made.feeds) > 1:
        return made
    optional = {value.name for value in bench.graph.model.graph.inputs if value.is_initializer()}
    for feeds in samples:
        if optional.isdisjoint(feeds) and bench.sizer.admits(shapes_of(feeds)) and _rows(feeds) > 1:
            return timed_run(session, {name: array[:2] for name, array in feeds.items()})
    return None


def _rows(feeds: Feeds) -> int:
    return len(next(iter(feeds.values())))


def _doubt(session: Session, whole: TimedRun | None, tolerance: float) -> str | None:
    if whole is None:
        return "no generated input could confirm it; send a sample with two rows"
    rows = range(_rows(whole.feeds))
    alone = [
        timed_run(session, {name: x[[row]] for name, x in whole.feeds.items()}) for row in rows
    ]
    for name, error in output_errors(
        _joined([one.outputs for one in alone]), whole.outputs
    ).items():
        if error > tolerance:
            return f"in a probe '{name}' moved by {error:.1e} with the other rows of its batch"
    return None


def _joined(parts: list[Outputs]) -> Outputs:
    alike = (name for name in parts[0] if len({part[name].shape[1:] for part in parts}) == 1)
    return {name: np.concatenate([part[name] for part in parts]) for name in alike}


def _extends(session: Session, feeds: Feeds, padding: Padding, tolerance: float) -> bool:
    feeds = {**feeds, padding.mask: np.ones_like(feeds[padding.mask])}
    length = max(1, feeds[padding.mask].shape[1] - _APPENDED)
    short = {
        name: x[:, :length].copy() if name in padding.inputs else x for name, x in feeds.items()
    }
    padded = {name: x.copy() for name, x in feeds.items()}
    for name in padding.inputs:
        padded[name][:, length:] = 0
    try:
        expected, longer = timed_run(session, short).outputs, timed_run(session, padded).outputs
    except (SessionFailure, OutOfMemory, Terminated):
        return False
    for name, axis in padding.outputs.items():
        longer[name] = longer[name].take(range(length), axis)
    return max(output_errors(longer, expected).values()) <= tolerance
