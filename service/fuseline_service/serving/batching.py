"""Chooses the waiting rows that run together, from their shapes and masks alone."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Literal, Self, TypeVar

import numpy as np

from fuseline_planner.contract.batching import Batching, Padding
from fuseline_planner.contract.limits import CUDA_BATCH_TOKENS
from fuseline_planner.contract.signature import Port, Signature
from fuseline_service.tensors.raw_codec import Array

MAX_REQUESTS = 256  # in one batch, which also bounds the search for its members

# Where there is no axis of tokens, a token is as much as one 16 x 16 patch of an RGB image.
_VALUES_IN_A_TOKEN = 768
_ROWS_IN_A_TOKEN = 64  # at most, however narrow a table is
_SKIPPED_COST = 1 / 16  # padding that no kernel works on is still embedded, zeroed and copied
# What one more run costs, in tokens, and so the padding that is worth adding to save it. On two
# cores MiniLM takes 0.05 ms a token, and 0.3 ms a run, counting the round trip to the worker.
# The figure for a GPU is a guess.
_RUN_COST = {"cpu": 6, "cuda": 256}


def default_budget(kind: Literal["cpu", "cuda"], threads: int) -> int:
    """A larger batch is no faster for each token on a CPU, and only holds up other requests."""
    return CUDA_BATCH_TOKENS if kind == "cuda" else 256 * max(threads, 2)


@dataclass(frozen=True)
class BatchRules:
    budget: int  # tokens in one run
    run_cost: int = 0
    inputs: frozenset[str] = frozenset()  # those of a batch; none where batching is off
    sequences: frozenset[str] = frozenset()  # those of them whose axis 1 counts tokens
    padding: Padding | None = None
    max_rows: int = 0  # in one batch; 0 is no limit

    @property
    def padding_cost(self) -> float:
        """The cost of a padding token, where a real token costs 1."""
        return _SKIPPED_COST if self.padding and self.padding.skipped else 1

    @classmethod
    def of(
        cls,
        signature: Signature,
        batching: Batching,
        padding: Padding | None,
        kind: Literal["cpu", "cuda"],
        budget: int,
        max_rows: int = 0,
    ) -> Self:
        if not batching.enabled:
            return cls(budget)
        required = [port for port in signature.inputs if not port.optional]
        inputs = frozenset(port.name for port in required)
        sequences = {port.name for port in required if _is_sequence(port)}
        if padding and inputs >= {padding.mask, *padding.inputs}:
            sequences |= {padding.mask, *padding.inputs}
        else:
            padding = None
        return cls(budget, _RUN_COST[kind], inputs, frozenset(sequences), padding, max_rows)


def _is_sequence(port: Port) -> bool:
    """Token ids, or a vector for each token, of any length."""
    rank = 2 if port.datatype in ("INT32", "INT64") else 3
    if port.shape is None or len(port.shape) != rank:
        return False
    return isinstance(port.shape[1], str) or port.shape[1] == -1


class Request:
    """One request's inputs. What only a batch needs to know of them is worked out on demand."""

    def __init__(self, inputs: Mapping[str, Array], rules: BatchRules) -> None:
        self.inputs = inputs
        self.padding = rules.padding
        self.rows = 0  # it stays so for a request that runs alone and whole
        self.row_tokens = 1 / _ROWS_IN_A_TOKEN  # padding included
        if inputs.keys() != rules.inputs:
            return
        rows = {len(array) if array.ndim else 0 for array in inputs.values()}
        # With no data at all, any number of rows costs the client nothing, and each piece a run.
        if len(rows) != 1 or not any(array.size for array in inputs.values()) or 0 in rows:
            return
        self.rows = rows.pop()
        for name, array in inputs.items():
            length = array.shape[1] if name in rules.sequences and array.ndim > 1 else 0
            by_size = array.size / self.rows / _VALUES_IN_A_TOKEN
            self.row_tokens = max(self.row_tokens, length, by_size)

    @cached_property
    def length(self) -> int:
        """Its sequence length if it may be padded, and otherwise 0."""
        return self.padding.extensible_length(self.inputs) if self.rows and self.padding else 0

    @cached_property
    def form(self) -> Hashable:
        """Requests of one form can share a batch."""
        free = (self.padding.mask, *self.padding.inputs) if self.padding and self.length else ()
        return bool(free), frozenset(
            (name, array.shape[2 if name in free else 1 :]) for name, array in self.inputs.items()
        )

    @cached_property
    def _tokens_before(self) -> Array | None:
        """The running total of the rows' costs, from 0. None if all rows cost the same."""
        if not (self.padding and self.padding.skipped):
            return None
        mask = self.inputs[self.padding.mask]
        if mask.ndim != 2:
            return None
        hidden = mask.shape[1] - np.count_nonzero(mask, axis=1)
        return np.concatenate([[0], np.cumsum(self.row_tokens - hidden * (1 - _SKIPPED_COST))])

    def tokens(self, start: int, stop: int) -> float:
        if (before := self._tokens_before) is None:
            return (stop - start) * self.row_tokens
        return float(before[stop] - before[start])

    def reach(self, start: int, stop: int, budget: int) -> int:
        """Where the rows that fit the budget end. One row always does."""
        if (stop - start) * self.row_tokens <= budget:
            return stop
        if (before := self._tokens_before) is None:
            end = start + int(budget / self.row_tokens)
        else:
            end = int(np.searchsorted(before, before[start] + budget, "right")) - 1
        return min(max(end, start + 1), stop)


T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Part(Generic[T]):
    """Some rows of a request; most often all of them."""

    owner: T
    request: Request
    start: int
    stop: int
    alone: bool = False  # it was in a batch that failed

    @property
    def whole(self) -> bool:
        return self.stop - self.start == self.request.rows

    def fits(self, budget: int) -> bool:
        return self.request.reach(self.start, self.stop, budget) == self.stop


def take_batch(queue: list[Part[T]], rules: BatchRules) -> list[Part[T]]:
    """Remove the next batch. It always holds the head of the queue, so nothing starves.

    Of a head that is over the budget it takes the first rows, and the rest goes to the back.
    """
    head = queue.pop(0)
    end = head.request.reach(head.start, head.stop, rules.budget)
    if end < head.stop:
        queue.append(Part(head.owner, head.request, end, head.stop, head.alone))
        head.stop = end
        return [head]
    if not queue or head.alone or not head.request.rows:
        return [head]
    others = _fill_batch(head, queue[: MAX_REQUESTS - 1], rules)
    if others:
        taken = set(others)
        queue[:MAX_REQUESTS] = [part for part in queue[:MAX_REQUESTS] if part not in taken]
    return [head, *others]


def _fill_batch(head: Part[T], waiting: Sequence[Part[T]], rules: BatchRules) -> list[Part[T]]:
    """The parts that fit beside the head, oldest first, while padding costs less than it saves."""
    padding_cost = rules.padding_cost
    others: list[Part[T]] = []
    form, length = head.request.form, head.request.length
    rows, tokens, waste = head.stop - head.start, head.request.tokens(head.start, head.stop), 0.0
    for part in waiting:
        request, own_rows = part.request, part.stop - part.start
        if part.alone or not own_rows or request.form != form:
            continue
        if 0 < rules.max_rows < rows + own_rows:
            continue
        longest = max(length, request.length)
        added = (rows * (longest - length) + own_rows * (longest - request.length)) * padding_cost
        if waste + added > rules.run_cost * (len(others) + 1):
            continue
        more = added + request.tokens(part.start, part.stop)
        if tokens + more <= rules.budget:
            others.append(part)
            rows, length, tokens, waste = rows + own_rows, longest, tokens + more, waste + added
    return others
