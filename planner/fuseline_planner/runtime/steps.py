"""Runs a step model, and holds its key-value cache."""

import mmap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fuseline_kernels.problems.paged_attention import NO_SEQUENCE, PAGE_TOKENS
from fuseline_kernels.tensors import Array
from fuseline_planner.contract import generation as ports
from fuseline_planner.contract.graph_events import GraphEvent
from fuseline_planner.runtime.card_session import CardSession
from fuseline_planner.runtime.cuda_graphs import bucket
from fuseline_planner.runtime.ort_values import Held, dtype_named, held_zeros, hold
from fuseline_planner.runtime.sessions import Feeds, Session, SessionSettings


class Chunk(NamedTuple):
    """The new tokens of one sequence."""

    tokens: Sequence[int]
    start: int  # the position of the first
    pages: Sequence[int]  # that hold the sequence, these tokens included


class SharedWeights(NamedTuple):
    """One copy of the weights, by their names in each of the two models."""

    in_model: Held
    in_step: Held


def _card_of(settings: SessionSettings) -> int | None:
    return settings.device if settings.provider == "cuda" else None


def shared_weights(built: Path, form: ports.StepFormat, settings: SessionSettings) -> SharedWeights:
    files = {}
    for name in {weight.file for weight in form.shared}:
        with (built / name).open("rb") as stream:
            files[name] = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    in_model, card = {}, _card_of(settings)
    for weight in form.shared:
        if weight.name_in_model not in in_model:
            content = np.frombuffer(files[weight.file], np.uint8, weight.size, weight.offset)
            in_model[weight.name_in_model] = hold(content, weight.onnx_type, weight.shape, card)
    return SharedWeights(in_model, {w.name: in_model[w.name_in_model] for w in form.shared})


class StepSession:
    """For one thread. It raises what a `Session` does."""

    def __init__(
        self,
        built: Path,
        form: ports.StepFormat,
        settings: SessionSettings,
        pages: int,
        weights: Held | None = None,
        report: Callable[[GraphEvent], None] = lambda event: None,
    ) -> None:
        card = _card_of(settings)
        caches = {
            cache.name: held_zeros(dtype_named(cache.dtype), (pages, *cache.page_shape), card)
            for cache in form.caches
        }
        path, self._widest = built / ports.STEP_MODEL, -(-form.context // PAGE_TOKENS)
        self._session: Session | CardSession
        if settings.provider == "cuda":
            self._session = CardSession(
                path, settings, our_kernels=True, report=report, weights=weights, resident=caches
            )
        else:
            self._session = Session(
                path, settings, our_kernels=True, weights=weights, resident=caches
            )
        self.replays = isinstance(self._session, CardSession) and self._session.captures

    def run(self, chunks: Sequence[Chunk]) -> Array:
        """Returns the logits that follow each chunk."""
        rows, sequences = sum(len(chunk.tokens) for chunk in chunks), len(chunks)
        width = max(len(chunk.pages) for chunk in chunks)
        if self.replays:  # a graph has fixed shapes, so round up to a few sizes
            rows, sequences, width = bucket(rows), bucket(sequences), self._widest
        tokens, positions = np.zeros((rows, 1), np.int64), np.zeros(rows, np.int32)
        owners = np.full(rows, NO_SEQUENCE, np.int32)
        table, last_rows = np.zeros((sequences, width), np.int32), np.zeros(sequences, np.int32)
        end = 0
        for number, chunk in enumerate(chunks):
            own = slice(end, end := end + len(chunk.tokens))
            tokens[own, 0], owners[own] = chunk.tokens, number
            positions[own] = range(chunk.start, chunk.start + len(chunk.tokens))
            table[number, : len(chunk.pages)], last_rows[number] = chunk.pages, end - 1
        feeds: Feeds = {
            ports.TOKENS: tokens,
            ports.POSITIONS: positions,
            ports.SEQUENCES: owners,
            ports.PAGE_TABLE: table,
            ports.LAST_ROWS: last_rows,
        }
        logits: Array = self._session.run(feeds)[ports.LOGITS]
        return logits[: len(chunks)]
