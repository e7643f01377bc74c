"""The plan cache: tuned decisions by partition number, and the code that they compiled to."""

import hashlib
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fuseline_kernels.backend import Candidate, Precision
from fuseline_kernels.problems.problem import Problem
from fuseline_planner.caching.protocol import Cache
from fuseline_planner.contract.plan import Speedup
from fuseline_planner.contract.record import Record
from fuseline_planner.decisions.decision import Decision, Decisions, applied, work
from fuseline_planner.decisions.policy import Policy
from fuseline_planner.partition.partitions import Partition
from fuseline_planner.runtime.sessions import Feeds

_CHECKSUM_BYTES = 32
_MOST_TIMINGS = 16


class _Choice(Record):
    candidates: tuple[Candidate, ...] = ()
    slower: str | None = None  # why ONNX Runtime's own version won
    timing: dict[str, float]


class _ModelTiming(Record):
    """What timing the whole model found. It holds only for the samples that it was timed at."""

    speedup: tuple[Speedup, ...]
    slower: dict[int, str]  # the partitions that it took from our kernels, and why


class _Entry(Record):
    engines: tuple[str, ...]
    choices: dict[int, _Choice]  # a partition that is not here gets its default
    timings: dict[str, _ModelTiming]  # by the digest of the samples, the latest last
    complete: bool


@dataclass(frozen=True)
class Recalled:
    decisions: Decisions
    complete: bool  # if not, some partitions are yet to be tuned
    speedup: tuple[Speedup, ...] | None  # None: the whole model has not been timed at these samples
    timings: Mapping[str, _ModelTiming]


@dataclass(frozen=True)
class TimedModel:
    """The decisions once the whole model has been timed, and its speed-ups."""

    decisions: Decisions
    speedup: tuple[Speedup, ...]


@dataclass(frozen=True)
class PlanCache:
    store: Cache | None
    key: str
    policy: Policy

    def recall(self, defaults: Decisions, samples: Sequence[Feeds]) -> Recalled | None:
        """None is a miss: there is no entry, or it is damaged, or it does not fit this graph."""
        stored = (self.store.get(self.key) if self.store else None) or b""
        checksum, packed = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(packed).digest() != checksum:
            return None
        try:
            text, _, code = zlib.decompress(packed).partition(b"\n")
            entry = _Entry.model_validate_json(text)
        except (zlib.error, ValueError):
            return None
        # Float constants are not hashed, and a few of them, such as masks, decide what is matched.
        if entry.engines != tuple(part.engine for part in defaults):
            return None
        decisions = dict(defaults)
        for part, default in defaults.items():
            if (choice := entry.choices.get(part.id)) is None:
                continue
            if default.state != "applied" or not (
                choice.slower or self._fits(part, choice, default.precision)
            ):
                return None
            chosen = replace(default, candidates=choice.candidates)
            if choice.slower:
                chosen = Decision.declined("slower", choice.slower)
            decisions[part] = replace(chosen, timing=choice.timing)
        self.policy.backend.preload_code(code)
        if (timing := entry.timings.get(_digest(samples))) is None:
            return Recalled(decisions, entry.complete, None, entry.timings)
        for part in decisions:
            if reason := timing.slower.get(part.id):
                decisions[part] = Decision.declined("slower", reason)
        return Recalled(decisions, entry.complete, timing.speedup, entry.timings)

    def keep(
        self,
        decisions: Decisions,
        timed: TimedModel | None,
        samples: Sequence[Feeds],
        earlier: Recalled | None,
    ) -> None:
        """`decisions` are those from before the whole model was timed, which any samples share."""
        if self.store is None:
            return
        shared = {part: made for part, made in decisions.items() if not made.depends_on_weights}
        choices = {}
        for part, made in shared.items():
            if made.state == "applied":
                choices[part.id] = _Choice(candidates=made.candidates, timing=dict(made.timing))
            elif made.fallback and made.fallback.code == "slower":
                choices[part.id] = _Choice(slower=made.fallback.message, timing=dict(made.timing))
        complete = len(shared) == len(decisions)
        timings = dict(earlier.timings) if earlier else {}
        if timed and complete:
            lost = {part.id: timed.decisions[part].fallback for part in applied(decisions)}
            slower = {n: why.message for n, why in lost.items() if why and why.code == "slower"}
            timings[_digest(samples)] = _ModelTiming(speedup=timed.speedup, slower=slower)
        entry = _Entry(
            engines=tuple(part.engine for part in decisions),
            choices=choices,
            timings=dict(list(timings.items())[-_MOST_TIMINGS:]),
            complete=complete,
        )
        code = self.policy.backend.export_code([*work(shared), *self.policy.conversions.items()])
        packed = zlib.compress(entry.model_dump_json().encode() + b"\n" + code, level=1)
        self.store.put(self.key, hashlib.sha256(packed).digest() + packed)

    def _fits(self, partition: Partition, choice: _Choice, precision: Precision) -> bool:
        return len(choice.candidates) == len(partition.calls) and all(
            self._offered(call.problem, candidate, precision)
            for call, candidate in zip(partition.calls, choice.candidates, strict=True)
        )

    def _offered(self, problem: Problem, candidate: Candidate, precision: Precision) -> bool:
        """Tuning may have taken each bucket's configuration from a different candidate."""
        kin = [
            other.configs
            for other in self.policy.allowed(problem, precision)
            if (other.kernel, other.precision, len(other.configs))
            == (candidate.kernel, candidate.precision, len(candidate.configs))
        ]
        return bool(kin) and all(
            config in offered
            for config, offered in zip(candidate.configs, zip(*kin, strict=True), strict=True)
        )


def _digest(samples: Sequence[Feeds]) -> str:
    """Contents count too: padding, routers and loops make the time depend on them."""
    hashed = hashlib.sha256()
    for number, feeds in enumerate(samples):
        for name, array in sorted(feeds.items()):
            hashed.update(repr((number, name, array.shape)).encode())
            hashed.update(
                ascii(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
            )
    return hashed.hexdigest()
