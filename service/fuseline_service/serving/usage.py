"""The inference requests that a model version has had, and how long they took."""

from dataclasses import dataclass, field

from fuseline_service.serving.executions import Runs


@dataclass
class Usage:
    last_at: float = 0  # by time.time
    succeeded: Runs = field(default_factory=Runs)
    failed: Runs = field(default_factory=Runs)
    # Of those that succeeded. Each request of a batch counts the whole batch's run.
    queue_seconds: float = 0
    compute_seconds: float = 0
