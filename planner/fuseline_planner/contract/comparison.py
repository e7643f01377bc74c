"""The result of `fuseline bench`: a planned model against stock. Every field is public."""

from typing import Literal

from fuseline_planner.contract.plan import Counts, Shapes, StockForm
from fuseline_planner.contract.record import Record


class SideTiming(Record):
    best_ms: float
    median_ms: float
    noise: float  # the relative difference between the best times of even and odd rounds


class CaseTiming(Record):
    stock: SideTiming
    planned: SideTiming
    rounds: int
    speedup: float  # of the best times
    verdict: Literal["faster", "slower", "unclear"]


class BenchmarkCase(Record):
    shapes: Shapes
    answers: Literal["agree", "unsure", "differ"]
    relative_error: float | None
    note: str | None
    timing: CaseTiming | None  # a wrong answer is not timed, except at precision int8
    stock_error: float | None = None  # against the same reference; None where nothing is timed


class Comparison(Record):
    target: str
    hardware: str
    threads: int
    tolerance: float
    counts: Counts
    cases: tuple[BenchmarkCase, ...]
    stock_form: StockForm = "uploaded"
