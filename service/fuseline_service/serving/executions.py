"""What a model version's workers have run, by the number of rows in a run."""

from collections import defaultdict
from dataclasses import dataclass


@dataclass
class Runs:
    count: int = 0
    seconds: float = 0


class Executions:
    """Runs that succeeded. A request that can't be batched counts as one row."""

    def __init__(self) -> None:
        self.by_rows: defaultdict[int, Runs] = defaultdict(Runs)

    @property
    def count(self) -> int:
        return sum(runs.count for runs in self.by_rows.values())

    @property
    def rows(self) -> int:
        return sum(rows * runs.count for rows, runs in self.by_rows.items())

    def add(self, rows: int, seconds: float) -> None:
        runs = self.by_rows[rows]
        runs.count += 1
        runs.seconds += seconds
