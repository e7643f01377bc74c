"""Chooses the configuration of each CUDA kernel in each bucket, the most costly first.

No kernel is dropped here. Its time is recorded beside that of ONNX Runtime's own nodes, and
`model.py` tries the whole model without those that lost.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from fuseline_kernels.backend import Candidate
from fuseline_kernels.extents import evaluate, product
from fuseline_kernels.support import Execution, SupportError
from fuseline_kernels.tensors import Sizes
from fuseline_planner.contract.errors import OutOfMemory
from fuseline_planner.decisions.decision import Candidates, Decision, Decisions, by_signature
from fuseline_planner.partition.partitions import Partition
from fuseline_planner.probes.partition_inputs import partition_inputs
from fuseline_planner.probes.sizes import Scale
from fuseline_planner.runtime.cuda_provider import must_be_staged, staged_nodes
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.tuning.events import timed_stream
from fuseline_planner.tuning.scales import FULL_BATCH, LARGE, OTHERS, SMALL
from fuseline_planner.tuning.timing import Times, time_interleaved, winner
from fuseline_planner.verification.partition_verifier import PartitionVerifier
from fuseline_planner.verification.source_nodes import feeds_for
from fuseline_planner.verification.workbench import Workbench

_TIMING_SECONDS = 0.1
_MOST_BYTES = 1 << 30  # of a partition's inputs and outputs; each configuration has its own copy
_FIRST = (LARGE["cuda"], FULL_BATCH, SMALL)
# A shape that does not run gives no timing, and what has been chosen so far stands.
_NO_TIMING = (OutOfMemory, MemoryError, SessionFailure)


@dataclass(frozen=True)
class _Race:
    """Among the configurations for one bucket of one call."""

    tuner: "_SignatureTuner"
    call: int
    bucket: int
    sizes: Sequence[Sizes]
    priority: float


def tune_on_card(bench: Workbench, decisions: Decisions, deadline: float) -> Decisions:
    """The buckets that are not reached by the deadline keep their defaults."""
    tuners = []
    for group in sorted(by_signature(decisions), key=len, reverse=True):
        default = decisions[group[0]]
        if time.monotonic() < deadline and not (default.timing or default.depends_on_weights):
            with suppress(*_NO_TIMING):
                tuners.append(_SignatureTuner(bench, group, default))
    races = [race for tuner in tuners for race in tuner.races()]
    for race in sorted(races, key=lambda race: race.priority, reverse=True):
        if time.monotonic() < deadline:
            with suppress(*_NO_TIMING):
                race.tuner.run(race)
    result = dict(decisions)
    for tuner in tuners:
        result |= dict.fromkeys(tuner.group, tuner.decision())
    return result


class _SignatureTuner:
    """It keeps no session and no tensor between races: those of all signatures would not fit."""

    def __init__(self, bench: Workbench, group: Sequence[Partition], default: Decision) -> None:
        self.group, self._bench, self._partition = group, bench, group[0]
        self._default, self._best = default, default.candidates
        self._stream = timed_stream(bench.settings.device)
        self._defects: list[str] = []
        # A crash can't be traced to one configuration, so the next build skips this signature.
        self._key = self._verifier().key(())
        self._timing = {} if bench.journal.crashed(self._key) else self._beside_stock()

    def races(self) -> Iterator[_Race]:
        """Priority is the signature's time in the whole model, halved for each further bucket."""
        if not self._timing:
            return
        cost = len(self.group) * max(self._timing.get(f"{s}_ms", 0) for s in ("small", "large"))
        for call in range(len(self._best)):
            for rank, (bucket, sizes) in enumerate(self._sizes_by_bucket(call).items()):
                yield _Race(self, call, bucket, sizes, cost / 2**rank)

    def run(self, race: _Race) -> None:
        rivals = self._rivals(race.call, race.bucket)
        if not rivals:
            return
        problem = self._partition.calls[race.call].problem
        self._bench.policy.backend.prepare((problem, rival) for rival in rivals)
        models = {self._best: self._model(self._best)}
        for rival in rivals:
            candidates = (*self._best[: race.call], rival, *self._best[race.call + 1 :])
            try:
                models[candidates] = self._model(candidates)
            except Execution as defect:
                self._defects.append(str(defect))
            except SupportError:
                continue  # as a tile that does not fit this card
        if len(models) == 1:
            return
        try:
            self._best = list(models)[winner(self._time(list(models.values()), race.sizes))]
        except SessionFailure as failure:
            if failure.cause != "guard":  # which only says that the shape is past a limit
                self._defects.append(f"the kernel failed: {failure}")

    def decision(self) -> Decision:
        """The winners if they agree with the source nodes, and else the default."""
        chosen = replace(self._default, timing=self._timing)
        if self._best != chosen.candidates:
            unverified = replace(chosen, candidates=self._best, error=None)
            verdict, _ = self._verifier().judge(unverified)
            if verdict.fallback and verdict.fallback.unexpected:
                self._defects.append(verdict.fallback.message)
            elif verdict.error is not None:
                chosen = verdict
                with suppress(*_NO_TIMING):
                    chosen = replace(verdict, timing=self._beside_stock())
        if self._defects:
            return replace(chosen, note=f"another configuration was left out: {self._defects[0]}")
        return chosen

    def _verifier(self) -> PartitionVerifier:
        return PartitionVerifier(self._bench, self._partition)

    def _beside_stock(self) -> dict[str, float]:
        """Ours includes the conversions at its edges. It is timed alone where stock can't run."""
        ours = {"ms": self._model(self._best)}
        if not self._bench.settings.source_on_cpu:
            with suppress(*_NO_TIMING):
                return self._small_and_large(ours | {"stock_ms": self._model(())})
        return self._small_and_large(ours)

    def _small_and_large(self, models: Mapping[str, ir.Model]) -> dict[str, float]:
        shapes = {"small": self._sizes(SMALL), "large": self._sizes(LARGE["cuda"])}
        if shapes["small"] == shapes["large"]:
            del shapes["small"]
        found = {name: sizes for name, sizes in shapes.items() if sizes is not None}
        timings = self._time(list(models.values()), list(found.values()))
        return {
            f"{name}_{side}": times.milliseconds
            for name, sides in zip(found, timings, strict=False)
            for side, times in zip(models, sides, strict=True)
        }

    def _sizes(self, scale: Scale) -> Sizes | None:
        """Only the partition's edge must fit in memory, since no answer is computed beside it."""
        sizes = next(self._bench.sizer.attempts(scale, ()), None)
        if sizes is None:
            return None
        edge = map(self._bench.graph.tensor, (*self._partition.inputs, *self._partition.outputs))
        size = sum(evaluate(product(t.shape), sizes) * t.dtype.itemsize for t in edge if t)
        return sizes if size <= _MOST_BYTES else None

    def _sizes_by_bucket(self, call: int) -> dict[int, list[Sizes]]:
        """The buckets that requests reach, in the order in which they matter."""
        backend, problem = self._bench.policy.backend, self._partition.calls[call].problem
        *limits, _ = backend.bucket_limits(problem, self._best[call])
        rows = backend.build(problem, self._best[call]).rows
        found: dict[int, list[Sizes]] = {}
        for scale in (*_FIRST, *OTHERS):
            if (sizes := self._sizes(scale)) is not None:
                bucket = sum(evaluate(rows, sizes) > (limit or 0) for limit in limits)
                known = found.setdefault(bucket, [])
                if not known or (scale in _FIRST and sizes not in known):
                    known.append(sizes)
        return found

    def _rivals(self, call: int, bucket: int) -> list[Candidate]:
        """The best so far, with each other configuration that is offered for this bucket."""
        best, problem = self._best[call], self._partition.calls[call].problem
        offered = self._bench.policy.allowed(problem, self._default.precision)
        before, after = best.configs[:bucket], best.configs[bucket + 1 :]
        rivals = {
            other.configs[bucket]: replace(
                best,
                configs=(*before, other.configs[bucket], *after),
                deterministic=best.deterministic and other.deterministic,
            )
            for other in offered
            if other.kernel == best.kernel and other.configs[bucket] != best.configs[bucket]
        }
        return list(rivals.values())

    def _model(self, candidates: Candidates) -> ir.Model:
        """The partition alone. With no candidates, that is its source nodes."""
        chosen = dict(zip(self._partition.calls, candidates, strict=False))
        return self._bench.lower(chosen, self._partition)

    def _time(self, models: Sequence[ir.Model], shapes: Sequence[Sizes]) -> list[list[Times]]:
        """Each model's times at each shape, up to the first for which there are no inputs."""
        bench, timings = self._bench, []
        names = sorted({value.name or "" for model in models for value in model.graph.inputs})
        values, rng = [bench.values[name] for name in names], np.random.default_rng(0)
        settings = replace(bench.settings, stream=self._stream.handle)
        with bench.journal.running(self._key):
            sessions = [bench.open(model, settings) for model in models]
            if any(staged_nodes(one) or must_be_staged(one, settings) for one in sessions):
                return []  # its time would be that of its copies
            for sizes in shapes:
                feeds = partition_inputs(bench.graph, self._partition, values, sizes, rng)
                if feeds is None:
                    break
                runs = [session.enqueuer(feeds_for(session, feeds)) for session in sessions]
                timings.append(time_interleaved(runs, _TIMING_SECONDS, timer=self._stream.seconds))
        return timings
