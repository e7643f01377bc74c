"""Checks every applied partition on the activations that a real request gives it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import onnx_ir as ir

from fuseline_kernels.extents import evaluate, product
from fuseline_planner.contract.errors import OutOfMemory, Terminated
from fuseline_planner.decisions.decision import Decisions, applied
from fuseline_planner.partition.partitions import Partition
from fuseline_planner.probes.model_inputs import shapes_of
from fuseline_planner.probes.requests import TimedRun, timed_run
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Feeds
from fuseline_planner.verification.partition_verifier import PartitionVerifier
from fuseline_planner.verification.partitions import verify_partition
from fuseline_planner.verification.workbench import Workbench

_HELD_BYTES = 256 << 20  # of activations at a time; for more, the model runs again
_FAILURES = (SessionFailure, OutOfMemory, Terminated)


class ActivationCheck:
    """Remembers the requests that it has used, so that none is used twice."""

    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self._used: set[TimedRun] = set()
        self.compared: set[Partition] = set()

    def run(self, decisions: Decisions, requests: Sequence[TimedRun]) -> Decisions:
        """The decisions, with a fallback for each partition that disagrees."""
        fresh = [request.feeds for request in requests if request not in self._used]
        self._used.update(requests)
        return decisions | (self._check(applied(decisions), fresh) if fresh else {})

    def _check(self, decisions: Decisions, requests: Sequence[Feeds]) -> Decisions:
        """Opening a partition costs more than running it, so each sees all the requests at once."""
        bench, result = self._bench, {}
        inputs = {
            part: PartitionVerifier(bench, part).input_names(decision.candidates)
            for part, decision in decisions.items()
        }
        for batch in self._batches(inputs, requests):
            activations = self._record({name for part in batch for name in inputs[part]}, requests)
            for part in batch:
                verifier = PartitionVerifier(bench, part, activations)
                result[part] = verify_partition(verifier, decisions[part])
                if verifier.has_compared:
                    self.compared.add(part)
        return result

    def _batches(
        self, inputs: dict[Partition, set[str]], requests: Sequence[Feeds]
    ) -> Iterator[list[Partition]]:
        """Partitions whose inputs fit in memory together."""
        graph = self._bench.graph
        each_sizes = [self._bench.sizer.read(shapes_of(feeds)) for feeds in requests]
        batch: list[Partition] = []
        held = 0
        for part, names in inputs.items():
            tensors = filter(None, (graph.tensor(self._bench.values[name]) for name in names))
            size = sum(
                evaluate(product(t.shape), sizes) * t.dtype.itemsize
                for t in tensors
                for sizes in each_sizes
            )
            if batch and held + size > _HELD_BYTES:
                yield batch
                batch, held = [], 0
            batch.append(part)
            held += size
        if batch:
            yield batch

    def _record(self, names: Iterable[str], requests: Sequence[Feeds]) -> list[Feeds]:
        """The named tensors in each run without our kernels, but for runs that fail."""
        model = self._bench.graph.model.clone()
        graph = model.graph
        values = ir.convenience.create_value_mapping(graph)
        inner = [values[name] for name in sorted(names) if any(name not in one for one in requests)]
        if not inner:
            return list(requests)
        graph.outputs.clear()
        graph.outputs.extend(value for value in inner if value.graph is graph)
        recorded: list[Feeds] = []
        with suppress(*_FAILURES):
            session = self._bench.open(model, self._bench.settings.literal())
            for feeds in requests:
                with suppress(*_FAILURES):
                    recorded.append({**feeds, **timed_run(session, feeds).outputs})
        return recorded
