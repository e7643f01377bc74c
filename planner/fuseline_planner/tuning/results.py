"""What a contest between a planned model and stock ONNX Runtime found. Every field is public."""

from statistics import median
from typing import Literal, Self

from fuseline_planner.contract.plan import Counts, Shapes
from fuseline_planner.contract.record import Record
from fuseline_planner.tuning.race import MODEL_MARGIN, Times


class Side(Record):
    best_ms: float
    median_ms: float
    noise: float  # how far the best time is from itself, as a share of it

    @classmethod
    def of(cls, times: Times) -> Self:
        middle = round(median(times.rounds) * 1e3, 4)
        return cls(best_ms=times.milliseconds, median_ms=middle, noise=round(times.noise, 4))


class Timing(Record):
    stock: Side
    planned: Side
    rounds: int
    speedup: float  # of the best times
    verdict: Literal["faster", "slower", "unclear"]

    @classmethod
    def of(cls, stock: Times, planned: Times) -> Self:
        faster, slower = planned.beats(stock, MODEL_MARGIN), stock.beats(planned, MODEL_MARGIN)
        return cls(
            stock=Side.of(stock),
            planned=Side.of(planned),
            rounds=len(stock.rounds),
            speedup=round(stock.best / planned.best, 3),
            verdict="faster" if faster else "slower" if slower else "unclear",
        )


class Case(Record):
    shapes: Shapes
    answers: Literal["agree", "unsure", "differ"]
    relative_error: float | None
    note: str | None
    timing: Timing | None  # a wrong answer is not timed


class Comparison(Record):
    target: str
    hardware: str
    threads: int
    tolerance: float
    counts: Counts
    cases: tuple[Case, ...]
