"""Times several ways of doing one thing in turn, and tells a difference from noise."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fuseline_planner.contract.plan import Shapes, Speedup, SpeedVerdict, StockForm

MODEL_MARGIN = 0.03  # the lead, beyond the noise, by which a whole model counts as the faster

_CONFIG_MARGIN = 0.03
_SAMPLE_SECONDS = 1e-3  # a shorter run is repeated, for the clock and the wake-up of threads
_FEWEST_ROUNDS, _ENOUGH_ROUNDS, _MOST_ROUNDS = 2, 6, 30
_LEAD = 1.03  # a lead over the default that is worth extra rounds to confirm
_CHANCE = 0.02  # the p-value that a winner's count of rounds must reach; six of six just does


@dataclass(frozen=True)
class Times:
    """Seconds for one run, in each round."""

    rounds: tuple[float, ...]

    @property
    def best(self) -> float:
        """The minimum is the steadiest statistic, since other load can only add time."""
        return min(self.rounds)

    @property
    def milliseconds(self) -> float:
        return round(self.best * 1e3, 4)

    @property
    def noise(self) -> float:
        """The relative difference between the best of the even rounds and of the odd ones."""
        return abs(min(self.rounds[::2]) - min(self.rounds[1::2])) / self.best

    def beats(self, other: "Times", margin: float) -> bool:
        wins = sum(mine < theirs for mine, theirs in zip(self.rounds, other.rounds, strict=True))
        rounds = len(self.rounds)
        by_luck = sum(math.comb(rounds, n) for n in range(wins, rounds + 1)) / 2**rounds
        needed = 1 + margin + self.noise + other.noise
        return by_luck <= _CHANCE and self.best * needed < other.best


@dataclass(frozen=True)
class PairedTimes:
    """A planned model's times, and those of what it is compared with, from the same rounds."""

    planned: Times
    stock: Times

    @property
    def verdict(self) -> SpeedVerdict:
        if self.planned.beats(self.stock, MODEL_MARGIN):
            return "faster"
        return "slower" if self.stock.beats(self.planned, MODEL_MARGIN) else "same"

    def speedup(self, shapes: Shapes, stock_form: StockForm) -> Speedup:
        return Speedup(
            shapes=shapes,
            stock_ms=self.stock.milliseconds,
            planned_ms=self.planned.milliseconds,
            noise=round(self.planned.noise + self.stock.noise, 4),
            verdict=self.verdict,
            stock_form=stock_form,
        )


def winner(timings: Sequence[Sequence[Times]]) -> int:
    """Variant 0, unless another beats it at one shape and loses to it at none."""
    better = [
        variant
        for variant in range(1, len(timings[0]) if timings else 0)
        if any(times[variant].beats(times[0], _CONFIG_MARGIN) for times in timings)
        and not any(times[0].beats(times[variant], _CONFIG_MARGIN) for times in timings)
    ]
    return min(
        better, key=lambda i: sum(times[i].best / times[0].best for times in timings), default=0
    )


def time_interleaved(
    runs: Sequence[Callable[[], object]],
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
    patience: float = 0,
    timer: Callable[[Callable[[], object], int], float] | None = None,
) -> list[Times]:
    """The first run is the default. Rounds go on for about `seconds`, or until they can tell.

    Within `patience` seconds they also go on until a lead of any run is shown to be real.
    A `timer` repeats a run so many times and gives the seconds for one, in the clock's place.
    """

    def by_clock(run: Callable[[], object], repeats: int) -> float:
        start = clock()
        for _ in range(repeats):
            run()
        return (clock() - start) / repeats

    timed, start = timer or by_clock, clock()
    # The first run pays for the choice of algorithms. ONNX Runtime plans its memory by that run,
    # so the second pays for touching it.
    quickest = min(timed(run, 1) for run in runs)
    if quickest < 10 * _SAMPLE_SECONDS or clock() - start < patience / 4:
        quickest = min(timed(run, 1) for run in runs)
    repeats = max(1, min(50, int(_SAMPLE_SECONDS / max(quickest, 1e-9))))
    rounds: list[list[float]] = [[] for _ in runs]
    for number in range(_MOST_ROUNDS):
        challenged = number > 0 and min(map(min, rounds)) * _LEAD < min(rounds[0])
        if number >= (_ENOUGH_ROUNDS if challenged else _FEWEST_ROUNDS):
            elapsed = clock() - start
            if elapsed > seconds and (elapsed > patience or _is_settled(rounds)):
                break
        for turn in range(len(runs)):
            index = (number + turn) % len(runs)  # none always follows the same other
            rounds[index].append(timed(runs[index], repeats))
    return [Times(tuple(times)) for times in rounds]


def _is_settled(rounds: Sequence[Sequence[float]]) -> bool:
    """After enough rounds, the fastest run is either level with each other one or beats it."""
    first, *others = sorted((Times(tuple(times)) for times in rounds), key=lambda one: one.best)
    return len(first.rounds) >= _ENOUGH_ROUNDS and all(
        other.best < first.best * _LEAD or first.beats(other, MODEL_MARGIN) for other in others
    )
