"""Runs the built model, to confirm what the graph shows about its rows and its padding."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TypeAlias

import numpy as np

from fuseline_planner.contract.batching import Batching, Padding
from fuseline_planner.contract.errors import OutOfMemory, Terminated
from fuseline_planner.decisions.decision import applied
from fuseline_planner.independence.analysis import Independence
from fuseline_planner.probes.model_inputs import shapes_of
from fuseline_planner.probes.requests import TimedRun, timed_run
from fuseline_planner.probes.sizes import Scale
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Feeds, Outputs, Session
from fuseline_planner.verification.compare import output_errors
from fuseline_planner.verification.model import Verified
from fuseline_planner.verification.noise_floor import Floor, with_nudged_partitions
from fuseline_planner.verification.sensitivity import sensitivity
from fuseline_planner.verification.tolerance import bound
from fuseline_planner.verification.workbench import Workbench

_IsNoise: TypeAlias = Callable[[str, float], bool]  # of an output's name and its error

_SCALE = Scale(2, 13, past=3)
_APPENDED = 5


def confirmed(
    independence: Independence,
    bench: Workbench,
    path: Path,
    verified: Verified,
    samples: Sequence[Feeds],
) -> Independence:
    if not independence.batching.enabled:
        return independence
    session = Session(path, verified.settings, our_kernels=True)

    @cache
    def floors() -> Floor:
        """Other shapes may add up in another order, which a quantiser turns into whole steps."""
        quantised = sensitivity(bench.graph).quantised
        if not (quantised and request):
            return {}
        return with_nudged_partitions(bench, applied(verified.decisions), [request], quantised)

    def is_noise(name: str, error: float) -> bool:
        return error <= bench.tolerance or error <= bound(bench.tolerance, floors().get(name, 0))

    request: TimedRun | None
    try:
        doubt = _doubt(session, request := _request(session, bench, samples), is_noise)
    except (SessionFailure, OutOfMemory, Terminated) as failure:
        request, doubt = None, f"the test run to confirm it failed ({failure})"
    if doubt or request is None:
        return independence.without_batching(
            f"the graph shows its rows to be independent, but {doubt}"
        )
    padding = independence.padding
    if padding and padding.extensible:
        doubt = _padding_doubt(session, request.feeds, padding, is_noise)
    if padding and doubt:
        reason = (
            f"the graph shows that padding changes no answer, but {doubt};"
            " send texts of equal length"
        )
        padding = padding.model_copy(update={"extensible": False, "reason": reason})
    reason = f"{independence.batching.reason}, and a test run confirms it"
    return replace(independence, batching=Batching(enabled=True, reason=reason), padding=padding)


def _request(session: Session, bench: Workbench, samples: Sequence[Feeds]) -> TimedRun | None:
    """One with several rows that differ: made up, or else the client's."""
    made = bench.generator(session).near(_SCALE)
    if made and _rows(made.feeds) > 1:
        return made
    optional = {value.name for value in bench.graph.model.graph.inputs if value.is_initializer()}
    for feeds in samples:
        if optional.isdisjoint(feeds) and bench.sizer.admits(shapes_of(feeds)) and _rows(feeds) > 1:
            return timed_run(session, {name: array[:2] for name, array in feeds.items()})
    return None


def _rows(feeds: Feeds) -> int:
    return len(next(iter(feeds.values())))


def _doubt(session: Session, whole: TimedRun | None, is_noise: _IsNoise) -> str | None:
    if whole is None:
        return "no generated input could confirm it; send a sample with two rows"
    rows = range(_rows(whole.feeds))
    alone = [
        timed_run(session, {name: x[[row]] for name, x in whole.feeds.items()}) for row in rows
    ]
    for name, error in output_errors(
        _joined([one.outputs for one in alone]), whole.outputs
    ).items():
        if not is_noise(name, error):
            return f"in a test run '{name}' changed by {error:.1e} when its rows were batched"
    return None


def _joined(parts: list[Outputs]) -> Outputs:
    """Without the outputs whose rows do not fit together."""
    joined: Outputs = {}
    for name in parts[0]:
        pieces = [part[name] for part in parts]
        if isinstance(pieces[0], list):  # a map for each row
            joined[name] = [row for piece in pieces for row in piece]
        elif len({piece.shape[1:] for piece in pieces}) == 1:
            joined[name] = np.concatenate(pieces)
    return joined


def _padding_doubt(
    session: Session, feeds: Feeds, padding: Padding, is_noise: _IsNoise
) -> str | None:
    feeds = {**feeds, padding.mask: np.ones_like(feeds[padding.mask])}
    appended = min(_APPENDED, *(feeds[name].shape[1] - 1 for name in padding.inputs))
    if appended < 1:
        return "no test input with more than one token was available to confirm it"
    short, padded = dict(feeds), dict(feeds)
    for name in padding.inputs:
        short[name], padded[name] = feeds[name][:, :-appended].copy(), feeds[name].copy()
        padded[name][:, -appended:] = 0
    try:
        expected, longer = timed_run(session, short).outputs, timed_run(session, padded).outputs
    except (SessionFailure, OutOfMemory, Terminated) as failure:
        return f"the test run to confirm it failed ({failure})"
    for name, axis in padding.outputs.items():
        longer[name] = longer[name].take(range(longer[name].shape[axis] - appended), axis)
    for name, error in output_errors(longer, expected).items():
        if not is_noise(name, error):
            return f"in a test run '{name}' changed by {error:.1e} when padding was added"
    return None
