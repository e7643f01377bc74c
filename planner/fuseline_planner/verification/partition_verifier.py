"""Runs one partition's kernels beside its own source nodes."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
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
from fuseline_planner.partition.partitions import Partition
from fuseline_planner.probes.model_inputs import shapes_of
from fuseline_planner.probes.partition_inputs import partition_inputs
from fuseline_planner.probes.quantised_rows import at_extremes
from fuseline_planner.probes.sizes import Scale
from fuseline_planner.runtime.cuda_provider import must_be_staged, staged_nodes
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Feeds, Session
from fuseline_planner.verification.nudging import nudged
from fuseline_planner.verification.sensitivity import is_discontinuous
from fuseline_planner.verification.source_nodes import Comparison, Example, SourceNodes, feeds_for
from fuseline_planner.verification.tolerance import rounding
from fuseline_planner.verification.workbench import Workbench

_log = logging.getLogger(__name__)

_SEQUENCES = Scale(3, 19, past=5, spread=2)
# One row, several sequences, and more than a tile of each; no length is a multiple of a tile.
_SCALES = (Scale(1, 1), _SEQUENCES, Scale(1, 277))
# Ladders of row counts, largest first. The last two are for a model in which only one axis varies.
_BY_ROWS = (
    [Scale(max(1, 2**n // 128), min(2**n - 1, 127)) for n in range(14, 0, -1)],
    [Scale(2**n - 1, 1) for n in range(14, 7, -1)],
    [Scale(1, 2**n - 1) for n in range(14, 7, -1)],
)
_ATTEMPTS = 8
_REDRAWS = 2  # a near tie does not come back with other numbers, and a wrong kernel does
_REDRAW_SHARE = 1 / 16  # how far a redraw moves each input: several ulps, even in bf16


class PartitionVerifier:
    def __init__(
        self, bench: Workbench, partition: Partition, activations: Sequence[Feeds] | None = None
    ) -> None:
        """Given the `activations` of real runs, it uses those in place of generated inputs."""
        self.bench, self.partition = bench, partition
        self.has_compared = False  # whether any input has led to a verdict
        self._activations = activations
        self.defects: list[str] = []  # of candidates that lost their place to another
        self._backend = bench.policy.backend
        self._rng = np.random.default_rng(partition.id)
        self.source = bench.lower({}, partition)
        self._nodes = SourceNodes(bench, partition, self.source, self._rng)
        self._names = {value.name or "" for value in self.source.graph.inputs}
        self._examples: dict[object, Example | None] = {}

    def judge(self, decision: Decision) -> tuple[Decision, Session | None]:
        """The decision with its error, and a session to time it by; or the fallback in its place.

        Where nothing could be run there is no verdict, and the decision comes back as it was.
        """
        key = self.key(decision.candidates)
        if self.bench.journal.crashed(key):
            return Decision.declined(
                "execution", "the kernel crashed the build that tried it"
            ), None
        try:
            model = self._lower(decision.candidates)
            examples = self._covering(decision.candidates)
            if not examples:
                return decision, None
            with self.bench.journal.running(key):
                session, is_staged = self._open(model)
            return self._compare(session, examples, decision), None if is_staged else session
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

    def input_names(self, candidates: Candidates) -> set[str]:
        """Of the tensors that the kernels or the source nodes read."""
        self._lower(candidates)
        return self._names

    def key(self, candidates: Candidates) -> str:
        return digest([call.problem for call in self.partition.calls], candidates)

    def programs(self, candidates: Candidates) -> list[Program]:
        calls = zip(self.partition.calls, candidates, strict=True)
        return [self._backend.build(call.problem, candidate) for call, candidate in calls]

    def example(self, scale: Scale) -> Example | None:
        """Inputs near the scale that the source nodes can run, with their answer."""
        for sizes in islice(self._attempts(scale), _ATTEMPTS):
            if example := self._example_at(sizes):
                return example
        return None

    def example_in_bucket(self, program: Program, bucket: int) -> Example | None:
        """The largest example that the bucket runs; for the last bucket, the smallest."""
        is_last = bucket == len(program.buckets) - 1
        for scale in chain(*(map(reversed, _BY_ROWS) if is_last else _BY_ROWS)):
            sizes = next(self._attempts(scale), None)
            if sizes is not None and bucket_of(program, sizes) == bucket:
                return self._example_at(sizes)
        return None

    def _attempts(self, scale: Scale) -> Iterator[Sizes]:
        return self.bench.sizer.attempts(scale, self.partition.nodes)

    def _lower(self, candidates: Candidates) -> ir.Model:
        chosen = dict(zip(self.partition.calls, candidates, strict=True))
        model = self.bench.lower(chosen, self.partition)
        names = {value.name or "" for value in model.graph.inputs}
        if not names <= self._names:
            self._names |= names
            self._examples.clear()
        return model

    def _open(self, model: ir.Model) -> tuple[Session, bool]:
        """The session, and whether our CUDA nodes are staged in it though there is a provider."""
        settings = replace(self.bench.settings, tf32=False)
        session = self.bench.open(model, settings)
        if settings.provider == "cpu":
            return session, False
        if must_be_staged(session, settings):
            return self.bench.open(model, settings.stock()), True
        return session, bool(staged_nodes(session))

    def _covering(self, candidates: Candidates) -> list[Example]:
        if (recorded := self._activations) is not None:
            names, whole = sorted(self._names), (r for r in recorded if self._names <= r.keys())
            real = (self._nodes.answer({}, {name: run[name] for name in names}) for run in whole)
            return list(filter(None, real))
        examples = [example for example in map(self.example, _SCALES) if example]
        for program in self.programs(candidates):
            for bucket in range(len(program.buckets)):
                if all(bucket_of(program, example.sizes) != bucket for example in examples):
                    examples += filter(None, [self.example_in_bucket(program, bucket)])
        distinct = {repr(shapes_of(example.feeds)): example for example in examples}
        return [*distinct.values(), *filter(None, [self._at_extremes(candidates)])]

    def _at_extremes(self, candidates: Candidates) -> Example | None:
        if (usual := self.example(_SEQUENCES)) is None:
            return None
        rotates = any(candidate.precision == "int8" for candidate in candidates)
        feeds = at_extremes(self.partition, usual.feeds, self._rng, rotates=rotates)
        return None if feeds is None else self._nodes.answer(usual.sizes, feeds)

    def _example_at(self, sizes: Sizes) -> Example | None:
        key = tuple(sizes.items())
        if key not in self._examples:
            self._examples[key] = self._draw(sizes)
        return self._examples[key]

    def _draw(self, sizes: Sizes) -> Example | None:
        values = [self.bench.values[name] for name in sorted(self._names)]
        feeds = partition_inputs(self.bench.graph, self.partition, values, sizes, self._rng)
        return None if feeds is None else self._nodes.answer(sizes, feeds)

    def _compare(self, session: Session, examples: list[Example], decision: Decision) -> Decision:
        graph, nodes = self.bench.graph, self.partition.nodes
        # What 8 bits lose is measured for each input, and is no part of the tolerance.
        precision = "auto" if decision.precision == "int8" else decision.precision
        rounds = rounding(graph, nodes, self._backend, precision)
        allowed = rounds.of_partition(self.bench.policy.options.tolerance)
        may_tie = self._nodes.quantises or any(is_discontinuous(graph, node) for node in nodes)
        redraws = _REDRAWS if may_tie else 0

        def measure(example: Example) -> Comparison:
            with self.bench.journal.running(self.key(decision.candidates)):
                actual = session.run(feeds_for(session, example.feeds))
            return self._nodes.compare(actual, example, decision.candidates, allowed, rounds.ulp)

        agreed, refusals = [], []
        for example in examples:
            try:
                found = measure(example)
                for _ in range(redraws):
                    if found.verdict in ("differs", "unsure") and (again := self._redraw(example)):
                        found = measure(again)
            except OutOfMemory:
                continue
            except SessionFailure as failure:
                if failure.cause != "guard":
                    raise
                refusals.append(failure)  # past the kernel's limits, where the source would serve
                continue
            if found.verdict == "agrees":
                agreed.append(found.error)
            elif found.verdict != "unsure":
                shapes = [list(array.shape) for array in example.feeds.values()]
                inputs = "inputs" if self._activations is None else "a real run's activations"
                return Decision.declined(
                    "accuracy" if found.error <= rounds.of_partition() else "mismatch",
                    f"{found.reason}, on {inputs} with the shapes {shapes}",
                )
        if refusals and not agreed:
            raise refusals[0]
        if not agreed:
            return decision
        self.has_compared = True
        return replace(decision, error=max(*agreed, decision.error or 0))

    def _redraw(self, example: Example) -> Example | None:
        """Near enough to show the same defect, and far enough to break a tie."""
        return self._nodes.answer(example.sizes, nudged(example.feeds, self._rng, _REDRAW_SHARE))


def bucket_of(program: Program, sizes: Sizes) -> int | None:
    rows = evaluate(program.rows, sizes)
    limits = (bucket.max_rows for bucket in program.buckets)
    return next((i for i, limit in enumerate(limits) if limit is None or rows <= limit), None)
