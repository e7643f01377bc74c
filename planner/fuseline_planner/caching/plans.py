"""The plan cache: tuned decisions by partition number, and the code that they compiled to."""

import hashlib
import zlib
from dataclasses import dataclass, replace

from fuseline_kernels.backend import Candidate
from fuseline_kernels.problems.problem import Problem
from fuseline_planner.caching.protocol import Cache
from fuseline_planner.contract.plan import Speedup
from fuseline_planner.contract.record import Record
from fuseline_planner.decisions.decision import Decision, Decisions, work
from fuseline_planner.decisions.policy import Policy
from fuseline_planner.partition.partitions import Partition

_CHECKSUM_BYTES = 32


class _Choice(Record):
    candidates: tuple[Candidate, ...] = ()
    slower: str | None = None  # why ONNX Runtime's own version won
    timing: dict[str, float]


class _Entry(Record):
    engines: tuple[str, ...]
    choices: dict[int, _Choice]  # a partition that is not here gets its default
    speedup: tuple[Speedup, ...]
    complete: bool


@dataclass(frozen=True)
class Recalled:
    decisions: Decisions
    speedup: tuple[Speedup, ...]
    complete: bool  # if not, some partitions are yet to be tuned, and the whole model to be timed


@dataclass(frozen=True)
class PlanCache:
    store: Cache | None
    key: str
    policy: Policy

    def recall(self, defaults: Decisions) -> Recalled | None:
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
            if default.state != "applied" or not (choice.slower or self._fits(part, choice)):
                return None
            chosen = replace(default, candidates=choice.candidates)
            if choice.slower:
                chosen = Decision.declined("slower", choice.slower)
            decisions[part] = replace(chosen, timing=choice.timing)
        self.policy.backend.preload_code(code)
        return Recalled(decisions, entry.speedup, entry.complete)

    def keep(self, decisions: Decisions, speedup: tuple[Speedup, ...]) -> None:
        if self.store is None:
            return
        shared = {part: made for part, made in decisions.items() if not made.depends_on_weights}
        choices = {}
        for part, made in shared.items():
            if made.state == "applied":
                choices[part.id] = _Choice(candidates=made.candidates, timing=dict(made.timing))
            elif made.fallback and made.fallback.code == "slower":
                choices[part.id] = _Choice(slower=made.fallback.message, timing=dict(made.timing))
        entry = _Entry(
            engines=tuple(part.engine for part in decisions),
            choices=choices,
            speedup=speedup,
            complete=len(shared) == len(decisions),
        )
        code = self.policy.backend.export_code(work(shared))
        packed = zlib.compress(entry.model_dump_json().encode() + b"\n" + code, level=1)
        self.store.put(self.key, hashlib.sha256(packed).digest() + packed)

    def _fits(self, partition: Partition, choice: _Choice) -> bool:
        return len(choice.candidates) == len(partition.calls) and all(
            self._offered(call.problem, candidate)
            for call, candidate in zip(partition.calls, choice.candidates, strict=True)
        )

    def _offered(self, problem: Problem, candidate: Candidate) -> bool:
        """Tuning may have taken each bucket's configuration from a different candidate."""
        kin = [
            other.configs
            for other in self.policy.allowed(problem, self.policy.options.precision)
            if (other.kernel, other.precision, len(other.configs))
            == (candidate.kernel, candidate.precision, len(candidate.configs))
        ]
        return bool(kin) and all(
            config in offered
            for config, offered in zip(candidate.configs, zip(*kin, strict=True), strict=True)
        )
