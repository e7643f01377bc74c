"""The decision for each partition. Lowering is a function of the graph and of these."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self, TypeAlias

from fuseline_kernels.backend import Candidate, Precision
from fuseline_kernels.problems.problem import Problem
from fuseline_planner.contract.plan import Fallback, FallbackCode, State
from fuseline_planner.partition.partitions import Call, Partition

Candidates: TypeAlias = tuple[Candidate, ...]  # one for each of a partition's calls


@dataclass(frozen=True)
class Decision:
    state: State
    candidates: Candidates = ()
    precision: Precision = "auto"  # what the candidates were asked for
    fallback: Fallback | None = None
    note: str | None = None
    timing: Mapping[str, float] = field(default_factory=dict)
    # Its error against its source nodes; None until it has run beside them.
    error: float | None = None
    # Other weights might have led to another decision, so the plan cache must not keep it.
    depends_on_weights: bool = False

    @classmethod
    def declined(cls, code: FallbackCode, message: str) -> Self:
        return cls(
            "fallback",
            fallback=Fallback.because(code, message),
            depends_on_weights=code in ("accuracy", "mismatch", "execution"),
        )


Decisions: TypeAlias = dict[Partition, Decision]


def applied(decisions: Decisions) -> Decisions:
    return {part: made for part, made in decisions.items() if made.state == "applied"}


def choices(decisions: Decisions) -> dict[Call, Candidate]:
    return {
        call: candidate
        for part, made in applied(decisions).items()
        for call, candidate in zip(part.calls, made.candidates, strict=True)
    }


def work(decisions: Decisions) -> list[tuple[Problem, Candidate]]:
    """The distinct kernels that the decisions need."""
    return list(
        dict.fromkeys((call.problem, chosen) for call, chosen in choices(decisions).items())
    )


def by_signature(decisions: Decisions) -> Iterable[list[Partition]]:
    """The applied partitions, in groups that run the same kernels on the same problems."""
    groups: dict[object, list[Partition]] = {}
    for part, made in applied(decisions).items():
        signature = (part.engine, tuple(call.problem for call in part.calls), made.candidates)
        groups.setdefault(signature, []).append(part)
    return groups.values()


def all_declined(decisions: Decisions, code: FallbackCode, message: str) -> Decisions:
    return decisions | dict.fromkeys(applied(decisions), Decision.declined(code, message))
