"""Holds a model at `precision: int8` to its tolerance, by moving layers back to floats."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from fuseline_planner.contract.errors import OutOfMemory
from fuseline_planner.decisions.decision import Decisions, applied, by_signature, choices
from fuseline_planner.decisions.losses import layers_to_move
from fuseline_planner.decisions.precision import is_quantised, multiply_adds
from fuseline_planner.partition.partitions import Partition
from fuseline_planner.rewriting.tied_tables import rounded_tables
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.verification.compare import UNRELATED
from fuseline_planner.verification.model import journal_key
from fuseline_planner.verification.partition_verifier import PartitionVerifier
from fuseline_planner.verification.partitions import refine
from fuseline_planner.verification.reference import Reference
from fuseline_planner.verification.tolerance import bound
from fuseline_planner.verification.workbench import Workbench

# Shares of the tolerance. Verification runs with ONNX Runtime's fusions, which move the error a
# little. Where layers must move anyway, room is left for requests that lose more than these.
_ACCEPTED, _AIM = 0.95, 0.85
_REASON = (
    "the model is near or past its tolerance, and this layer is among those that add the most error"
)


class TablesTooCoarse(Exception):
    """With its tied embedding tables in 8 bits, the model is past its tolerance in any case."""


def within_tolerance(bench: Workbench, decisions: Decisions, reference: Reference) -> Decisions:
    """A model that does not run is left as it is, for verification to say why."""
    trials = _Trials(bench, decisions, reference)
    layers = [part for group in trials.signatures for part in group]
    tables = rounded_tables(bench.graph.model)
    if not (layers or tables):
        return decisions
    work = {part: multiply_adds(part, bench.policy.sizes) for part in layers}
    try:
        moved = layers_to_move(work, trials.error_with, _ACCEPTED / _AIM)
    except (SessionFailure, OutOfMemory):
        return decisions
    if moved is None and tables:
        raise TablesTooCoarse
    moved = layers if moved is None else moved
    return decisions | {part: trials.in_floats[part] for part in moved}


class _Trials:
    def __init__(self, bench: Workbench, decisions: Decisions, reference: Reference) -> None:
        self._bench, self._decisions, self._reference = bench, decisions, reference
        quantised = {part: made for part, made in applied(decisions).items() if is_quantised(made)}
        self.signatures = list(by_signature(quantised))

    @cached_property
    def in_floats(self) -> Decisions:
        """Each layer's verified decision, should it move."""
        # A card's own precision is TF32 or half, on tensor cores, and errs far less than int8.
        on_card = self._bench.policy.backend.kind == "cuda"
        result: Decisions = {}
        for group in self.signatures:
            verifier, coarse = PartitionVerifier(self._bench, group[0]), self._decisions[group[0]]
            finer = refine(verifier, coarse, "auto" if on_card else "fp32", _REASON)
            result |= dict.fromkeys(group, finer)
        return result

    def error_with(self, in_int8: Sequence[Partition]) -> float:
        """The worst output's error, as a share of the aim."""
        bench, reference = self._bench, self._reference
        others = {part for group in self.signatures for part in group}.difference(in_int8)
        decisions = self._decisions | {part: self.in_floats[part] for part in others}
        if bench.journal.crashed(key := journal_key(decisions)):
            raise SessionFailure("it crashed the build that ran it", "execution")
        shares = []
        with bench.journal.running(key):
            # ONNX Runtime's fusions are not verified yet, and their faults are not those of int8.
            settings = replace(bench.settings, ort_fusions=False)
            session = bench.open(bench.lower(choices(decisions)), settings)
            for request, *_ in reference.groups:
                try:
                    errors = reference.errors(session.run(request.feeds), request)
                except OutOfMemory:
                    continue
                except SessionFailure as failure:
                    if failure.cause == "guard":  # past a kernel's limits, where the source serves
                        continue
                    raise
                shares += [self._share(name, error) for name, error in errors.items()]
        return max(shares, default=0)

    def _share(self, output: str, error: float) -> float:
        tolerance = self._bench.tolerance
        allowed = bound(_AIM * tolerance, self._reference.floor(output, tolerance))
        return min(error, UNRELATED) / allowed
