"""Compares the step model's logits with those of the source, which keeps its own cache.

Three sequences of unequal lengths are read in chunks and then token by token, in shared steps and
in pages that lie in any order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, zip_longest

import numpy as np

from fuseline_kernels.problems.paged_attention import PAGE_TOKENS
from fuseline_kernels.tensors import Array
from fuseline_planner.generation.decoder import Decoder, name_of
from fuseline_planner.runtime.sessions import Session
from fuseline_planner.runtime.steps import Chunk, StepSession

_CHUNKS = ((21, 16, 1, 1), (5, 1, 1, 1, 1), (30, 1, 2, 1))
_LONGEST_WINDOW = 1024  # that a sequence is made to outgrow


@dataclass(frozen=True)
class Probe:
    tokens: list[int]
    ends: list[int]  # of its chunks
    pages: list[int]

    def chunks(self) -> Iterator[Chunk]:
        for start, end in pairwise([0, *self.ends]):
            yield Chunk(self.tokens[start:end], start, self.pages)


def probes(vocabulary: int, context: int, windows: Sequence[int]) -> list[Probe]:
    random = np.random.default_rng(0)
    longer = max((window for window in windows if window <= _LONGEST_WINDOW), default=0)
    first, *others = _CHUNKS
    plans = [(max(first[0], longer - first[1] // 2), *first[1:]), *others]
    ends = [sorted({min(end, context) for end in accumulate(sizes)}) for sizes in plans]
    counts = [-(-each[-1] // PAGE_TOKENS) for each in ends]
    pages = np.split(random.permutation(sum(counts)), np.cumsum(counts)[:-1])
    return [
        Probe(random.integers(vocabulary, size=each[-1]).tolist(), each, own.tolist())
        for each, own in zip(ends, pages, strict=True)
    ]


def source_logits(
    source: Session, decoder: Decoder, flag: str | None, probe: Probe, *, in_chunks: bool = True
) -> Array:
    """At the end of each chunk. `flag` tells a merged model whether it has a past."""
    takes_chunks = in_chunks and decoder.ids.shape[1] != 1
    ends = probe.ends if takes_chunks else range(1, probe.ends[-1] + 1)
    cache: dict[str, Array] = {}
    found = []
    for start, end in pairwise([0, *ends]):
        feeds = decoder.feeds(probe.tokens[start:end], start) | cache
        if flag:
            feeds[flag] = np.array([start > 0])
        outputs = source.run(feeds)
        cache = {past: outputs[present] for past, present in decoder.presents.items()}
        if end in probe.ends:
            found.append(outputs[name_of(decoder.logits)][0, -1].astype(np.float32))
    return np.stack(found)


def step_logits(session: StepSession, given: Sequence[Probe], *, together: bool) -> list[Array]:
    found: list[list[Array]] = [[] for _ in given]
    for chunks in zip_longest(*(probe.chunks() for probe in given)):
        due = [(rows, chunk) for rows, chunk in zip(found, chunks, strict=True) if chunk]
        for step in [due] if together else [[each] for each in due]:
            logits = session.run([chunk for _, chunk in step])
            for (rows, _), row in zip(step, logits, strict=True):
                rows.append(row.copy())
    return [np.stack(rows) for rows in found]
