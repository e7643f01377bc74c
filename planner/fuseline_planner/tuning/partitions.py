"""Times each distinct kernel against its other configurations and against ONNX Runtime's own."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fuseline_kernels.backend import Candidate
from fuseline_kernels.program import Bucket
from fuseline_planner.contract.errors import OutOfMemory
from fuseline_planner.decisions.decision import Candidates, Decision, Decisions, by_signature
from fuseline_planner.probes.model_inputs import shapes_of
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Session
from fuseline_planner.tuning.race import Times, race
from fuseline_planner.tuning.scales import LARGE, SMALL
from fuseline_planner.verification.partition_verifier import (
    Example,
    PartitionVerifier,
    bucket_of,
    feeds_for,
)
from fuseline_planner.verification.workbench import Workbench

BUDGET_SECONDS = {"cpu": 8.0, "cuda": 120.0}  # on CUDA most of it goes on compiling
_RACE_SECONDS = 0.1
_CONFIG_MARGIN = 0.03
# Alone, a partition pays for a call of run(), finds its weights in the cache, and is spared what
# ONNX Runtime would have fused it with. So it must lose by much, and by more than that call costs.
_STOCK_MARGIN, _CALL_SECONDS = 0.25, 20e-6


@dataclass(frozen=True)
class _Entrant:
    decision: Decision
    session: Session


def tune_partitions(bench: Workbench, decisions: Decisions) -> Decisions:
    """The commonest signatures come first; those that the budget leaves out keep their default."""
    deadline = time.monotonic() + BUDGET_SECONDS[bench.policy.backend.kind]
    result = dict(decisions)
    for group in sorted(by_signature(decisions), key=len, reverse=True):
        default = decisions[group[0]]
        if time.monotonic() < deadline and not (default.timing or default.depends_on_weights):
            try:
                result |= dict.fromkeys(
                    group, _tune(PartitionVerifier(bench, group[0]), default, deadline)
                )
            except (OutOfMemory, SessionFailure):
                continue  # a shape that does not run gives no timing, and the default is verified
    return result


def _tune(trial: PartitionVerifier, default: Decision, deadline: float) -> Decision:
    crashed = trial.bench.journal.crashed(_race_key(trial))
    best = None if crashed else _enter(trial, default.candidates)
    if best is None:
        return default
    for index in range(len(default.candidates)):
        best = _tune_call(trial, best, index, deadline)
    decision = _against_stock(trial, best)
    if trial.defects:
        return replace(decision, note=f"another configuration was left out: {trial.defects[0]}")
    return decision


def _enter(trial: PartitionVerifier, candidates: Candidates) -> _Entrant | None:
    """Only what agrees with the source nodes may race."""
    precision = trial.bench.policy.options.precision
    verdict, session = trial.judge(Decision("applied", candidates, precision))
    if verdict.fallback and verdict.fallback.unexpected:
        trial.defects.append(verdict.fallback.message)
    return _Entrant(verdict, session) if session and verdict.error is not None else None


def _race(
    trial: PartitionVerifier, entrants: Sequence[_Entrant], case: Example, *others: Session
) -> list[Times]:
    sessions = [*(entrant.session for entrant in entrants), *others]
    # A crash here can't be laid to one entrant, so the next build does not tune this signature.
    with trial.bench.journal.running(_race_key(trial)):
        return race([s.bound(feeds_for(s, case.feeds)) for s in sessions], _RACE_SECONDS)


def _race_key(trial: PartitionVerifier) -> str:
    return trial.key(())


def _tune_call(trial: PartitionVerifier, holder: _Entrant, index: int, deadline: float) -> _Entrant:
    policy, held = trial.bench.policy, holder.decision.candidates
    problem, default = trial.partition.calls[index].problem, held[index]
    rivals = [c for c in policy.allowed(problem, policy.options.precision) if c != default]
    if not rivals or time.monotonic() > deadline:
        return holder

    def with_call(candidate: Candidate) -> Candidates:
        return (*held[:index], candidate, *held[index + 1 :])

    policy.backend.prepare((problem, rival) for rival in rivals)
    entered = (_enter(trial, with_call(r)) for r in rivals if time.monotonic() < deadline)
    entrants = [holder, *filter(None, entered)]
    if len(entrants) == 1:
        return holder
    # A program joins buckets that have one configuration, but each may have its own winner.
    buckets = tuple(Bucket((), max_rows=limit) for limit in policy.backend.bucket_limits(problem))
    program = replace(trial.programs(held)[index], buckets=buckets)
    cases: dict[int, list[Example]] = {bucket: [] for bucket in range(len(program.buckets))}
    for case in _small_and_large(trial).values():
        cases.get(bucket_of(program, case.sizes) or 0, []).append(case)
    winners = {}
    for bucket, found in cases.items():
        found += [] if found else filter(None, [trial.case_in_bucket(program, bucket)])
        races = [_race(trial, entrants, case) for case in found]
        winners[bucket] = entrants[winner(races)].decision.candidates[index]

    chosen = merged(default, winners)
    return holder if chosen == default else _enter(trial, with_call(chosen)) or holder


def winner(races: Sequence[Sequence[Times]]) -> int:
    """Entrant 0, unless another beats it at one shape and loses to it at none."""
    better = [
        entrant
        for entrant in range(1, len(races[0]) if races else 0)
        if any(times[entrant].beats(times[0], _CONFIG_MARGIN) for times in races)
        and not any(times[0].beats(times[entrant], _CONFIG_MARGIN) for times in races)
    ]
    return min(
        better, key=lambda i: sum(times[i].best / times[0].best for times in races), default=0
    )


def merged(default: Candidate, winners: dict[int, Candidate]) -> Candidate:
    """Each bucket's configuration from its own winner. Another kernel must win every bucket."""
    if len(set(winners.values())) == 1:
        return winners[0]
    if len(default.configs) != len(winners):
        return default
    kin = [won if won.kernel == default.kernel else default for won in winners.values()]
    return replace(
        default,
        configs=tuple(won.configs[bucket] for bucket, won in enumerate(kin)),
        deterministic=all(won.deterministic for won in kin),
    )


def _small_and_large(trial: PartitionVerifier) -> dict[str, Example]:
    small, large = map(trial.case, (SMALL, LARGE[trial.bench.policy.backend.kind]))
    if small and large and shapes_of(small.feeds) == shapes_of(large.feeds):
        small = None
    return {name: case for name, case in (("small", small), ("large", large)) if case}


def _against_stock(trial: PartitionVerifier, entrant: _Entrant) -> Decision:
    stock = trial.bench.open(trial.source, trial.bench.placement)
    timing: dict[str, float] = {}
    losses = []
    for name, case in _small_and_large(trial).items():
        ours, theirs = _race(trial, [entrant], case, stock)
        timing |= {f"{name}_ms": ours.milliseconds, f"{name}_stock_ms": theirs.milliseconds}
        losses.append(theirs.beats(ours, _STOCK_MARGIN) and ours.best > theirs.best + _CALL_SECONDS)
    # Conversions at a kernel's edges mostly vanish among its neighbours, but are timed here.
    converts = any(
        (program.inputs, program.outputs) != (call.problem.inputs, call.problem.outputs)
        for call, program in zip(
            trial.partition.calls, trial.programs(entrant.decision.candidates), strict=True
        )
    )
    if losses and all(losses) and not converts:
        verdict = Decision.declined("slower", "ONNX Runtime's own version is faster at each shape")
        return replace(verdict, timing=timing)
    return replace(entrant.decision, timing=timing)
