"""Times each distinct kernel against its other configurations and against ONNX Runtime's own.

This is how it is done on a CPU. `cuda.py` does it on a card.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from fuseline_kernels.backend import Candidate, Precision
from fuseline_kernels.program import Bucket
from fuseline_planner.contract.errors import OutOfMemory
from fuseline_planner.decisions.decision import Candidates, Decision, Decisions, by_signature
from fuseline_planner.probes.model_inputs import shapes_of
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Session
from fuseline_planner.tuning.cuda import tune_on_card
from fuseline_planner.tuning.scales import LARGE, SMALL
from fuseline_planner.tuning.timing import Times, time_interleaved, winner
from fuseline_planner.verification.partition_verifier import PartitionVerifier, bucket_of
from fuseline_planner.verification.source_nodes import Example, feeds_for
from fuseline_planner.verification.workbench import Workbench

BUDGET_SECONDS = {"cpu": 8.0, "cuda": 120.0}  # on CUDA most of it goes on compiling
_TIMING_SECONDS = 0.1
# Alone, a partition pays for a call of run(), finds its weights in the cache, and is spared what
# ONNX Runtime would have fused it with. So it must lose by much, and by more than that call costs.
_STOCK_MARGIN, _CALL_SECONDS = 0.25, 20e-6


@dataclass(frozen=True)
class _Variant:
    decision: Decision
    session: Session


def tune_partitions(bench: Workbench, decisions: Decisions) -> Decisions:
    """The commonest signatures come first; those that the budget leaves out keep their default."""
    deadline = time.monotonic() + BUDGET_SECONDS[bench.policy.backend.kind]
    if bench.policy.backend.kind == "cuda":
        return tune_on_card(bench, decisions, deadline)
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


def _tune(verifier: PartitionVerifier, default: Decision, deadline: float) -> Decision:
    crashed = verifier.bench.journal.crashed(_timing_key(verifier))
    best = None if crashed else _verified(verifier, default.candidates, default.precision)
    if best is None:
        return default
    for index in range(len(default.candidates)):
        best = _tune_call(verifier, best, index, deadline)
    decision = _against_stock(verifier, best)
    if verifier.defects:
        return replace(decision, note=f"another configuration was left out: {verifier.defects[0]}")
    return decision


def _verified(
    verifier: PartitionVerifier, candidates: Candidates, precision: Precision
) -> _Variant | None:
    """Only what agrees with the source nodes is timed."""
    verdict, session = verifier.judge(Decision("applied", candidates, precision))
    if verdict.fallback and verdict.fallback.unexpected:
        verifier.defects.append(verdict.fallback.message)
    return _Variant(verdict, session) if session and verdict.error is not None else None


def _time(
    verifier: PartitionVerifier, variants: Sequence[_Variant], case: Example, *others: Session
) -> list[Times]:
    sessions = [*(variant.session for variant in variants), *others]
    # A crash here can't be traced to one variant, so the next build does not tune this signature.
    with verifier.bench.journal.running(_timing_key(verifier)):
        return time_interleaved(
            [partial(s.run, feeds_for(s, case.feeds)) for s in sessions], _TIMING_SECONDS
        )


def _timing_key(verifier: PartitionVerifier) -> str:
    return verifier.key(())


def _tune_call(
    verifier: PartitionVerifier, current: _Variant, index: int, deadline: float
) -> _Variant:
    policy, held = verifier.bench.policy, current.decision.candidates
    precision = current.decision.precision
    problem, default = verifier.partition.calls[index].problem, held[index]
    alternatives = [c for c in policy.allowed(problem, precision) if c != default]
    if not alternatives or time.monotonic() > deadline:
        return current

    def with_call(candidate: Candidate) -> Candidates:
        return (*held[:index], candidate, *held[index + 1 :])

    policy.backend.prepare((problem, other) for other in alternatives)
    others = (
        _verified(verifier, with_call(r), precision)
        for r in alternatives
        if time.monotonic() < deadline
    )
    variants = [current, *filter(None, others)]
    if len(variants) == 1:
        return current
    # A program joins buckets that have one configuration, but each may have its own winner.
    limits = policy.backend.bucket_limits(problem, default)
    buckets = tuple(Bucket((), max_rows=limit) for limit in limits)
    program = replace(verifier.programs(held)[index], buckets=buckets)
    cases: dict[int, list[Example]] = {bucket: [] for bucket in range(len(program.buckets))}
    for case in _small_and_large(verifier).values():
        cases.get(bucket_of(program, case.sizes) or 0, []).append(case)
    winners = {}
    for bucket, found in cases.items():
        found += [] if found else filter(None, [verifier.example_in_bucket(program, bucket)])
        timings = [_time(verifier, variants, case) for case in found]
        winners[bucket] = variants[winner(timings)].decision.candidates[index]

    chosen = merged(default, winners)
    return (
        current
        if chosen == default
        else _verified(verifier, with_call(chosen), precision) or current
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


def _small_and_large(verifier: PartitionVerifier) -> dict[str, Example]:
    small, large = map(verifier.example, (SMALL, LARGE["cpu"]))
    if small and large and shapes_of(small.feeds) == shapes_of(large.feeds):
        small = None
    return {name: case for name, case in (("small", small), ("large", large)) if case}


def _against_stock(verifier: PartitionVerifier, variant: _Variant) -> Decision:
    stock = verifier.bench.open(verifier.source, verifier.bench.settings)
    timing: dict[str, float] = {}
    losses = []
    for name, case in _small_and_large(verifier).items():
        ours, theirs = _time(verifier, [variant], case, stock)
        timing |= {f"{name}_ms": ours.milliseconds, f"{name}_stock_ms": theirs.milliseconds}
        losses.append(theirs.beats(ours, _STOCK_MARGIN) and ours.best > theirs.best + _CALL_SECONDS)
    # Conversions at a kernel's edges mostly vanish among its neighbours, but are timed here.
    converts = any(
        (program.inputs, program.outputs) != (call.problem.inputs, call.problem.outputs)
        for call, program in zip(
            verifier.partition.calls, verifier.programs(variant.decision.candidates), strict=True
        )
    )
    packing = verifier.bench.packing
    converts |= packing is not None and packing.packs(verifier.partition)
    if losses and all(losses) and not converts:
        verdict = Decision.declined("slower", "ONNX Runtime's own version is faster at each shape")
        return replace(verdict, timing=timing)
    return replace(variant.decision, timing=timing)
