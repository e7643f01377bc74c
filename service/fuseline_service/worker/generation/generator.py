"""A worker's running sequences, and the step that gives each its next token."""

from dataclasses import dataclass

import numpy as np

from fuseline_kernels.problems.paged_attention import PAGE_TOKENS
from fuseline_kernels.tensors import Array
from fuseline_planner.contract.errors import OutOfMemory
from fuseline_planner.contract.generation import StepFormat
from fuseline_planner.contract.graph_events import GraphEvent
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.steps import Chunk, StepSession
from fuseline_service.processes.frames import Failed
from fuseline_service.worker.generation.pages import PagePool
from fuseline_service.worker.generation.sampling import Sampler, log_probabilities
from fuseline_service.worker.generation.scheduler import Scheduler, Sequence
from fuseline_service.worker.step_messages import (
    CacheUse,
    Cancel,
    Capability,
    Finish,
    Generate,
    Stepped,
    Token,
)

_MOST_RUNNING = 128
_NOT_FINITE = Failed("invalid_input", "the model's logits for this text are NaN or infinite")


@dataclass
class _Stream:
    order: Generate
    sequence: Sequence
    sampler: Sampler


class Generator:
    def __init__(
        self,
        session: StepSession,
        form: StepFormat,
        pages: int,
        graph_events: list[GraphEvent],
        *,
        shares_steps: bool,
    ) -> None:
        """The session appends its CUDA graph events to `graph_events`."""
        self._session, self._form, self._graph_events = session, form, graph_events
        self._scheduler = Scheduler(PagePool(pages), _MOST_RUNNING, shares_steps=shares_steps)
        self._streams: dict[int, _Stream] = {}
        self._context = min(form.context, pages * PAGE_TOKENS)
        self._budget = 1
        self.busy = False  # whether a step is due, if only to report that pages are free

    @property
    def capability(self) -> Capability:
        return Capability(self._context, self._form.vocabulary, self._cache_use())

    def warm_up(self) -> None:
        self._session.run([Chunk([0], 0, [0])])

    def take(self, order: Generate | Cancel) -> None:
        self.busy = True
        if isinstance(order, Cancel):
            self._end(order.stream)
            return
        sequence, self._budget = Sequence(order.stream, list(order.prompt)), order.budget
        self._streams[order.stream] = _Stream(order, sequence, Sampler(order.sampling))
        self._scheduler.add(sequence)

    def step(self) -> Stepped:
        counts = self._scheduler.next_step(self._budget) if self._streams else {}
        tokens, failures = self._run(counts) if counts else ([], {})
        for stream in (*failures, *(token.stream for token in tokens if token.finish)):
            self._end(stream)
        self.busy, events = bool(self._streams), tuple(self._graph_events)
        self._graph_events.clear()
        return Stepped(tokens, failures, len(counts), self._cache_use(), events)

    def _run(self, counts: dict[Sequence, int]) -> tuple[list[Token], dict[int, Failed]]:
        chunks = [
            Chunk(each.tokens[each.computed : each.computed + count], each.computed, each.pages)
            for each, count in counts.items()
        ]
        try:
            logits = self._session.run(chunks)
        except (SessionFailure, OutOfMemory) as error:
            return [], dict.fromkeys((each.stream for each in counts), Failed.of(error))
        tokens, failures = [], {}
        for (sequence, count), row in zip(counts.items(), logits, strict=True):
            if not np.isfinite(row.max()):
                failures[sequence.stream] = _NOT_FINITE
                continue
            self._scheduler.ran(sequence, count)
            if not sequence.pending:
                tokens.append(self._next_token(self._streams[sequence.stream], row))
        return tokens, failures

    def _next_token(self, stream: _Stream, logits: Array) -> Token:
        order, sequence = stream.order, stream.sequence
        reused = sequence.reused if len(sequence.tokens) == len(order.prompt) else 0
        sequence.tokens.append(chosen := stream.sampler.choose(logits))
        finish: Finish | None = None
        if chosen in order.end_ids:
            finish = "stop"
        elif len(sequence.tokens) >= min(len(order.prompt) + order.max_tokens, self._context):
            finish = "length"
        if (likeliest := order.sampling.logprobs) is None:
            return Token(order.stream, chosen, finish, reused=reused)
        return Token(
            order.stream, chosen, finish, *log_probabilities(logits, chosen, likeliest), reused
        )

    def _end(self, stream: int) -> None:
        if ended := self._streams.pop(stream, None):
            self._scheduler.remove(ended.sequence)

    def _cache_use(self) -> CacheUse:
        pool = self._scheduler.pool
        pages = pool.size - pool.available, pool.available - pool.free, pool.free
        return CacheUse(*(count * self._form.page_bytes for count in pages))
