"""Runs one partition's kernels beside its own source nodes."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice

import numpy as np
import onnx_ir as ir

from fuseline_kernels.extents import evaluate
from fuseline_kernels.program import Program
from fuseline_kernels.support import SupportError
from fuseline_kernels.tensors import Sizes
from fuseline_planner.contract.digest import digest
from fuseline_planner.contract.errors import DeviceLost, OutOfMemory
from fuseline_planner.decisions.decision import Candidates, Decision
from fuseline_planner.lowering.lower import lower
from fuseline_planner.partition.partitions import Partition
from fuseline_planner.probes.model_inputs import shapes_of
from fuseline_planner.probes.partition_inputs import partition_inputs
from fuseline_planner.probes.sizes import Scale
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Feeds, Outputs, Session
from fuseline_planner.verification.compare import nudged, output_errors
from fuseline_planner.verification.sensitivity import is_step
from fuseline_planner.verification.tolerance import rounding
from fuseline_planner.verification.workbench import Workbench

_log = logging.getLogger(__name__)

# One row, several sequences, and more than a tile of each; no length is a multiple of a tile.
_SCALES = (Scale(1, 1), Scale(3, 19, past=5, spread=2), Scale(1, 277))
# Ladders of row counts, largest first. The last two are for a model in which only one axis varies.
_BY_ROWS = (
    [Scale(max(1, 2**n // 128), min(2**n - 1, 127)) for n in range(14, 0, -1)],
    [Scale(2**n - 1, 1) for n in range(14, 7, -1)],
    [Scale(1, 2**n - 1) for n in range(14, 7, -1)],
)
_ATTEMPTS = 8
_REDRAWS = 2  # a near tie does not come back with other numbers, and a wrong kernel does
_NOISE_MARGIN = 4  # times what one ulp in the inputs does to the source's own result


@dataclass(frozen=True)
class Example:
    sizes: Sizes
    feeds: Feeds
    expected: Outputs


def feeds_for(session: Session, feeds: Feeds) -> Feeds:
    """A kernel may read a value for its shape that the source nodes do not, and the reverse."""
    return {name: feeds[name] for name in session.input_shapes}


class PartitionVerifier:
    def __init__(self, bench: Workbench, partition: Partition) -> None:
        self.bench, self.partition = bench, partition
        self.defects: list[str] = []  # of candidates that lost their place to another
        self._backend = bench.policy.backend
        self._rng = np.random.default_rng(partition.id)
        self.source = lower(bench.graph, self._backend, {}, only=partition)
        self._names = {value.name for value in self.source.graph.inputs}
        self._cases: dict[object, Example | None] = {}

    def judge(self, decision: Decision) -> tuple[Decision, Session | None]:
        """The decision with its error, and the session that ran it; or the fallback in its place.

        Where nothing could be run there is no verdict, and the decision comes back as it was.
        """
        key = self.key(decision.candidates)
        if self.bench.journal.crashed(key):
            return Decision.declined(
                "execution", "the kernel crashed the build that tried it"
            ), None
        try:
            model = self._lower(decision.candidates)
            cases = self._covering(self.programs(decision.candidates))
            if not cases:
                return decision, None
            with self.bench.journal.running(key):
                session = self.bench.open(model, replace(self.bench.placement, tf32=False))
            return self._compare(session, cases, decision), session
        except SupportError as refusal:
            return Decision.declined(refusal.code, str(refusal)), None
        except SessionFailure as failure:
            return Decision.declined("execution", f"the kernel failed: {failure}"), None
        except (OutOfMemory, MemoryError):
            return decision, None
        except (DeviceLost, OSError):
            raise
        except Exception as defect:  # in lowering or packing; it need cost no more than the kernel
            _log.exception("partition %d could not be tried", self.partition.id)
            return Decision.declined("execution", f"it could not be built: {defect!r}"), None

    def key(self, candidates: Candidates) -> str:
        return digest([call.problem for call in self.partition.calls], candidates)

    def programs(self, candidates: Candidates) -> list[Program]:
        calls = zip(self.partition.calls, candidates, strict=True)
        return [self._backend.build(call.problem, candidate) for call, candidate in calls]

    def case(self, scale: Scale) -> Example | None:
        """Inputs near the scale that the source nodes can run, with their answer."""
        for sizes in islice(self._attempts(scale), _ATTEMPTS):
            if case := self._case_at(sizes):
                return case
        return None

    def case_in_bucket(self, program: Program, bucket: int) -> Example | None:
        """The largest case that the bucket runs; for the last bucket, the smallest."""
        is_last = bucket == len(program.buckets) - 1
        for scale in chain(*(map(reversed, _BY_ROWS) if is_last else _BY_ROWS)):
            sizes = next(self._attempts(scale), None)
            if sizes is not None and bucket_of(program, sizes) == bucket:
                return self._case_at(sizes)
        return None

    def _attempts(self, scale: Scale) -> Iterator[Sizes]:
        return self.bench.sizer.attempts(scale, self.partition.nodes)

    def _lower(self, candidates: Candidates) -> ir.Model:
        chosen = dict(zip(self.partition.calls, candidates, strict=True))
        model = lower(self.bench.graph, self._backend, chosen, only=self.partition)
        names = {value.name for value in model.graph.inputs}
        if not names <= self._names:
            self._names |= names
            self._cases.clear()
        return model

    @cached_property
    def _reference(self) -> Session | None:
        try:
            return self.bench.open(self.source, self.bench.placement.literal())
        except SessionFailure:
            return None

    def _covering(self, programs: Sequence[Program]) -> list[Example]:
        cases = [case for case in map(self.case, _SCALES) if case]
        for program in programs:
            for bucket in range(len(program.buckets)):
                if all(bucket_of(program, case.sizes) != bucket for case in cases):
                    cases += filter(None, [self.case_in_bucket(program, bucket)])
        return list({repr(shapes_of(case.feeds)): case for case in cases}.values())

    def _case_at(self, sizes: Sizes) -> Example | None:
        key = tuple(sizes.items())
        if key not in self._cases:
            self._cases[key] = self._draw(sizes)
        return self._cases[key]

    def _draw(self, sizes: Sizes) -> Example | None:
        values = [self.bench.values[name or ""] for name in sorted(self._names, key=str)]
        feeds = partition_inputs(self.bench.graph, self.partition, values, sizes, self._rng)
        expected = None if feeds is None else self._expect(feeds)
        if feeds is None or expected is None or not any(map(np.size, expected.values())):
            return None
        return Example(sizes, feeds, expected)

    def _expect(self, feeds: Feeds) -> Outputs | None:
        try:
            return (
                self._reference.run(feeds_for(self._reference, feeds)) if self._reference else None
            )
        except (SessionFailure, OutOfMemory):
            return None

    def _compare(self, session: Session, cases: list[Example], decision: Decision) -> Decision:
        graph, nodes = self.bench.graph, self.partition.nodes
        rounds = rounding(graph, nodes, self._backend, decision.precision)
        allowed = rounds.of_partition(self.bench.policy.options.tolerance)
        redraws = _REDRAWS if any(is_step(graph, node) for node in nodes) else 0

        def measure(case: Example) -> tuple[float, bool]:
            with self.bench.journal.running(self.key(decision.candidates)):
                actual = session.run(feeds_for(session, case.feeds))
            errors = output_errors(actual, case.expected)
            worst = max(errors.values())
            if worst <= allowed:
                return worst, True
            moved = self._expect(nudged(case.feeds, self._rng, rounds.ulp)) or case.expected
            # A source that one ulp moves by much is no excuse for a result that is unrelated.
            floors = output_errors(moved, case.expected)
            limits = {name: min(_NOISE_MARGIN * floor, 0.5) for name, floor in floors.items()}
            return worst, all(errors[name] <= max(allowed, limits[name]) for name in errors)

        agreed, refusals = [], []
        for case in cases:
            try:
                error, agrees = measure(case)
                for _ in range(redraws):
                    if not agrees and (again := self._draw(case.sizes)):
                        error, agrees = measure(again)
            except OutOfMemory:
                continue
            except SessionFailure as failure:
                if failure.cause != "guard":
                    raise
                refusals.append(failure)  # past the kernel's limits, where the source would serve
                continue
            if not agrees:
                return Decision.declined(
                    "accuracy" if error <= rounds.of_partition() else "mismatch",
                    f"the kernel is {error:.1e} from its source nodes, and {allowed:.1e} is "
                    f"allowed, on inputs of {[list(a.shape) for a in case.feeds.values()]}",
                )
            agreed.append(error)
        if refusals and not agreed:
            raise refusals[0]
        return replace(decision, error=max(agreed, default=None))


def bucket_of(program: Program, sizes: Sizes) -> int | None:
    rows = evaluate(program.rows, sizes)
    limits = (bucket.max_rows for bucket in program.buckets)
    return next((i for i, limit in enumerate(limits) if limit is None or rows <= limit), None)
