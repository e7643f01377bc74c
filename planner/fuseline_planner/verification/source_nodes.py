"""A partition's source nodes: their answers, and how far from those a right kernel may be."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import numpy as np
import onnx_ir as ir

from fuseline_kernels.tensors import Sizes
from fuseline_planner.contract.errors import OutOfMemory
from fuseline_planner.decisions.decision import Candidates
from fuseline_planner.partition.partitions import Partition
from fuseline_planner.probes.quantised_rows import rounded_by_block
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Feeds, Outputs, Session
from fuseline_planner.verification import near_ties
from fuseline_planner.verification.compare import (
    UNRELATED,
    describe_error,
    distance,
    non_finite,
    output_errors,
)
from fuseline_planner.verification.expected_loss import loss_limits, lossy_products, weight_noise
from fuseline_planner.verification.nudging import nudged
from fuseline_planner.verification.tolerance import bound, is_too_loose
from fuseline_planner.verification.workbench import Workbench


@dataclass(frozen=True)
class Example:
    """Inputs of a partition, with what its source nodes make of them."""

    sizes: Sizes
    feeds: Feeds
    expected: Outputs


@dataclass(frozen=True)
class Comparison:
    # "unsure": rounding moves the source nodes so far that a wrong kernel would pass.
    verdict: Literal["agrees", "unsure", "differs", "not finite"]
    error: float
    reason: str = ""


def feeds_for(session: Session, feeds: Feeds) -> Feeds:
    """A kernel may read a value for its shape that the source nodes do not, and the reverse."""
    return {name: feeds[name] for name in session.input_shapes}


class SourceNodes:
    def __init__(
        self, bench: Workbench, partition: Partition, model: ir.Model, rng: np.random.Generator
    ) -> None:
        """`model` holds these nodes alone."""
        self._bench, self._partition, self._model, self._rng = bench, partition, model, rng
        self.quantises = bool(near_ties.quantisers(model))
        self._weight_noise = cache(weight_noise)

    def answer(self, sizes: Sizes, feeds: Feeds) -> Example | None:
        """None if they do not run on the inputs, or give nothing."""
        feeds = rounded_by_block(self._partition, feeds)
        expected = self._run(feeds)
        if expected is None or not any(map(np.size, expected.values())):
            return None
        return Example(sizes, feeds, expected)

    def compare(
        self, actual: Outputs, example: Example, candidates: Candidates, allowed: float, ulp: float
    ) -> Comparison:
        """`actual` is what the candidates' kernels made of the example."""
        expected = example.expected
        errors = output_errors(actual, expected)
        past = {name: error for name, error in errors.items() if error > allowed}
        if not past:
            return Comparison("agrees", max(errors.values()))
        for name in past:
            if stray := non_finite(actual.get(name)) - non_finite(expected[name]):
                reason = f"the kernel gives {min(stray)}, and its source nodes do not"
                return Comparison("not finite", UNRELATED, reason)

        limits = self._limits(example, candidates, allowed, ulp)
        turned = self._with_ties_turned(example, ulp)
        for name, error in past.items():
            if others := [outputs[name] for outputs in turned if name in actual]:
                # A near tie excuses only the results that it reaches.
                rest = near_ties.without_ties(actual[name], expected[name], others)
                if (firm_error := distance(rest, expected[name])) > limits[name]:
                    return _differs(firm_error, limits[name], " where no rounding is near a tie")
                floor = max(distance(other, expected[name]) for other in others)
                limits[name] = bound(limits[name], floor)
            if error > limits[name]:
                return _differs(error, limits[name])
        is_blind = any(is_too_loose(allowed, limits[name]) for name in past)
        return Comparison("unsure" if is_blind else "agrees", max(past.values()))

    def _limits(
        self, example: Example, candidates: Candidates, allowed: float, ulp: float
    ) -> dict[str, float]:
        """The largest acceptable error of each output, near ties aside."""
        feeds, expected = example.feeds, example.expected
        floors = output_errors(self._run(nudged(feeds, self._rng, ulp)) or expected, expected)
        limits = {name: bound(allowed, floor) for name, floor in floors.items()}
        if lossy := lossy_products(self._partition, candidates, feeds):
            noises = {call: self._weight_noise(call) for call in lossy}
            losses = loss_limits(self._run, feeds, expected, noises, self._rng)
            return {name: max(limit, losses[name]) for name, limit in limits.items()}
        return limits

    def _with_ties_turned(self, example: Example, ulp: float) -> list[Outputs]:
        with suppress(SessionFailure, OutOfMemory):
            return near_ties.turned(self._leaning, example.feeds, ulp) if self.quantises else []
        return []

    def _run(self, feeds: Feeds) -> Outputs | None:
        try:
            return self._session.run(feeds_for(self._session, feeds)) if self._session else None
        except (SessionFailure, OutOfMemory):
            return None

    @cached_property
    def _session(self) -> Session | None:
        try:
            return self._bench.open(self._model, self._bench.settings.literal())
        except SessionFailure:
            return None

    @cached_property
    def _leaning(self) -> Session:
        model = near_ties.with_leaning_quantisers(self._model)
        return self._bench.open(model, self._bench.settings.literal())


def _differs(error: float, limit: float, where: str = "") -> Comparison:
    reason = f"the kernel differs from its source nodes {describe_error(error)}{where}"
    return Comparison("differs", error, f"{reason}, and {limit:.1e} is allowed")
