"""Decides which tokens each step runs, within the cache's pages and a budget of tokens."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from fuseline_kernels.problems.paged_attention import PAGE_TOKENS
from fuseline_service.worker.generation.pages import PagePool, prefix_key

# While any stream is answering, prompts get this part of the budget, so that it is not held up.
_PROMPT_SHARE = 8


@dataclass(eq=False)
class Sequence:
    stream: int
    tokens: list[int]  # the prompt, then the answer so far
    computed: int = 0  # how many of them are in the cache
    reused: int = 0  # how many of those another sequence computed
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of its first whole pages

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def missing_pages(self) -> int:
        return -(-len(self.tokens) // PAGE_TOKENS) - len(self.pages)

    def key(self, page: int) -> bytes:
        while len(self.keys) <= page:
            start, before = len(self.keys) * PAGE_TOKENS, self.keys[-1] if self.keys else b""
            self.keys.append(prefix_key(before, self.tokens[start : start + PAGE_TOKENS]))
        return self.keys[page]


class Scheduler:
    """First come, first served. When pages run out, the newest sequence is preempted."""

    def __init__(self, pool: PagePool, most_running: int, *, shares_steps: bool) -> None:
        """Without `shares_steps`, a step has one sequence, and no prefix is reused."""
        self.pool, self._most_running, self._shares_steps = pool, most_running, shares_steps
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._turn = 0

    def add(self, sequence: Sequence) -> None:
        """The sequence must fit in an empty cache."""
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self._running if sequence in self._running else self._waiting).remove(sequence)
        self.pool.release(sequence.pages)

    def next_step(self, budget: int) -> dict[Sequence, int]:
        """How many of its pending tokens each sequence runs."""
        self._grow()
        self._admit()
        if not self._shares_steps:
            self._turn += 1
            chosen = self._running[self._turn % len(self._running)]
            return {chosen: min(chosen.pending, budget)}
        for sequence in self._running:
            self._skip_known_pages(sequence)
        step = {sequence: 1 for sequence in self._running if sequence.pending == 1}
        left = max(budget // _PROMPT_SHARE, PAGE_TOKENS) if step else budget
        for sequence in self._prompts(left // 2):
            if left:
                step[sequence] = min(sequence.pending, left)
                left -= step[sequence]
        return step

    def ran(self, sequence: Sequence, count: int) -> None:
        first, sequence.computed = sequence.computed // PAGE_TOKENS, sequence.computed + count
        if self._shares_steps:
            for page in range(first, sequence.computed // PAGE_TOKENS):
                self.pool.publish(sequence.pages[page], sequence.key(page))

    def _prompts(self, room: int) -> Iterator[Sequence]:
        """The sequences in prefill, in order, except that those which fit in `room` go first."""
        later = []
        for sequence in self._running:
            if 1 < sequence.pending <= room:
                room -= sequence.pending
                yield sequence
            elif sequence.pending > 1:
                later.append(sequence)
        yield from later

    def _grow(self) -> None:
        for sequence in self._running:  # which may lose its last ones meanwhile
            while (
                sequence.missing_pages > self.pool.available and self._running[-1] is not sequence
            ):
                self._preempt()
            if sequence.missing_pages > self.pool.available:
                self._preempt()
            elif sequence.missing_pages:
                sequence.pages.append(self.pool.allocate())

    def _preempt(self) -> None:
        """Frees the newest sequence's pages. It later recomputes those that were evicted."""
        sequence = self._running.pop()
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed, sequence.reused = [], 0, 0
        self._waiting.appendleft(sequence)

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._most_running:
            sequence = self._waiting[0]
            known = list(self._known_pages(sequence, 0))
            needed = sequence.missing_pages - sum(map(self.pool.is_held, known))
            # A page is left for each running one, or this one would soon be preempted.
            if needed + len(self._running) > self.pool.available:
                return
            for page in known:
                self.pool.share(page)
            sequence.pages = known
            sequence.computed = sequence.reused = len(known) * PAGE_TOKENS
            sequence.pages += [self.pool.allocate() for _ in range(sequence.missing_pages)]
            self._running.append(self._waiting.popleft())

    def _known_pages(self, sequence: Sequence, first: int) -> Iterator[int]:
        """The cached pages of its prefix. The last token is always computed, for its logits."""
        for number in range(first, (len(sequence.tokens) - 1) // PAGE_TOKENS):
            if (page := self.pool.find(sequence.key(number))) is None:
                return
            yield page

    def _skip_known_pages(self, sequence: Sequence) -> None:
        """Another sequence with the same prompt may have got further since this was admitted."""
        first = sequence.computed // PAGE_TOKENS
        for number, page in enumerate(self._known_pages(sequence, first), first):
            self.pool.share(page)
            self.pool.release([sequence.pages[number]])
            sequence.pages[number] = page
            sequence.reused += (end := (number + 1) * PAGE_TOKENS) - sequence.computed
            sequence.computed = end
