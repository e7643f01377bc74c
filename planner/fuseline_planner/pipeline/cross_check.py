"""Checks the source model's answers on a card against the CPU's, before they are trusted."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fuseline_planner.contract.errors import (
    InvalidSample,
    OutOfMemory,
    Terminated,
    UnsupportedModel,
    quoted,
)
from fuseline_planner.pipeline.recognition import recognise
from fuseline_planner.probes.requests import timed_run
from fuseline_planner.probes.sizes import Sizer
from fuseline_planner.rewriting.source import Source, runnable
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Feeds, Session, SessionSettings
from fuseline_planner.verification.compare import UNRELATED, output_errors
from fuseline_planner.verification.judgement import judge
from fuseline_planner.verification.reference import Reference, remeasured, take_reference
from fuseline_planner.verification.workbench import Workbench

_SECONDS = 20.0  # after which the CPU starts no larger request
_UNCHECKED = "the card's reference was not checked, because the CPU could not run the source"
_NOISY = (
    "the reference was taken on the CPU, because the card's results differed from the CPU's by"
    " more than the tolerance"
)


class WrongOnCard(Exception):
    """The source fails on the card, or is further from the CPU's than rounding and noise allow."""


def checked_reference(bench: Workbench, samples: Sequence[Feeds]) -> Reference:
    """As `take_reference`, but it may raise `WrongOnCard`."""
    if bench.settings.stock().provider == "cpu":
        return take_reference(bench, samples)
    on_cpu = replace(bench.settings, source_on_cpu=True).stock()
    with tempfile.TemporaryDirectory(prefix="fuseline-") as folder:
        upload = Source(bench.source, bench.source_model())
        try:
            source = runnable(upload, on_cpu, Path(folder), offline=False)
        except UnsupportedModel:
            return _unchecked(take_reference(bench, samples))
        try:
            reference = take_reference(bench, samples)
        except InvalidSample:
            _second_opinion(bench, source, on_cpu, samples)
            raise  # the card has too little memory or time for it
        errors = list(_errors(source.path, on_cpu, reference))
        if errors and max(errors) <= bench.rounding.tolerance:
            return reference
        if reference.groups and not errors:
            return _unchecked(reference)
        second = _second_opinion(bench, source, on_cpu, samples)
    return second.with_note(_NOISY) if second.groups else second


def _unchecked(reference: Reference) -> Reference:
    """If the CPU can't run the source, two runs on the card must at least resemble each other."""
    for name, floor in reference.nudged_floor.items():
        if floor >= UNRELATED and name not in reference.sensitivity.random:
            raise UnsupportedModel(
                f"two runs of the model on the card give unrelated values for {quoted(name)}, and"
                " the CPU can't run it to tell whether the card is wrong; check the card with"
                " `fuseline doctor`, and send a sample or export the model in fp32"
            )
    return reference.with_note(_UNCHECKED)


def _errors(source: Path, on_cpu: SessionSettings, reference: Reference) -> Iterator[float]:
    """How far the reference is from the CPU, on one request of each group that the CPU can run."""
    session, deadline = Session(source, on_cpu.literal()), time.monotonic() + _SECONDS
    firsts = (group[0] for group in reference.groups)
    for request in sorted(firsts, key=lambda one: sum(x.size for x in one.feeds.values())):
        with suppress(SessionFailure, OutOfMemory, Terminated):
            expected = timed_run(session, request.feeds).outputs
            yield max(output_errors(request.outputs, expected).values())
        if time.monotonic() > deadline:
            return


def _second_opinion(
    bench: Workbench, source: Source, on_cpu: SessionSettings, samples: Sequence[Feeds]
) -> Reference:
    """The CPU's reference, if the source on the card is within its noise.

    The noise is the CPU's alone, because a faulty card's own runs would differ widely too.
    """
    graph, found = recognise(source.model, "cpu")  # which can measure noise in half precision
    host = Workbench(source.path, graph, Sizer(graph), bench.policy, on_cpu, bench.journal)
    reference, tolerance = take_reference(host, samples), bench.rounding.tolerance
    try:
        card = Session(bench.source, bench.settings.literal())
        judgement = judge(card, reference, tolerance)
        if judgement.verdict == "disagrees":
            recognised = [part for part in found.partitions if part.engine != "portable"]
            reference = remeasured(host, reference, judgement.suspects, recognised)
            judgement = judge(card, reference, tolerance)
    except SessionFailure as failure:
        raise WrongOnCard(f"the source fails on the card ({failure})") from failure
    if judgement.verdict == "disagrees":
        raise WrongOnCard(f"the source gives other answers on the card ({judgement.reason})")
    return reference
