"""Captures a CUDA graph for each set of shapes that recurs in a session's runs, and replays it.

Guards depend on shapes alone. A graph has exact shapes, and is captured only after a plain run of
them has succeeded, so a replay skips no guard that could fail.
"""

import gc
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from fuseline_kernels.tensors import Array, DType
from fuseline_planner.contract.errors import OutOfMemory
from fuseline_planner.contract.graph_events import GraphEvent
from fuseline_planner.runtime.card import Card, DeviceBuffer, DeviceTensor, PinnedBuffer, lay_out
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Feeds, Outputs, Session

log = logging.getLogger(__name__)

MAX_GRAPHS = 128
_REMEMBERED_SHAPES = 1024  # sets of shapes that have been seen but not captured
_POISON = 0xFF  # NaN as any float, so an output that a graph fails to write can't pass

# A call to CUDA from another thread would spoil a capture, so such a thread takes this first.
CAPTURE_LOCK = threading.RLock()

Key: TypeAlias = frozenset[tuple[str, DType, tuple[int, ...]]]
PlainRun: TypeAlias = Callable[[Sequence[str]], Outputs]  # of the same feeds, for these outputs


def bucket(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power


@dataclass
class _Graph:
    launch: Callable[[], None]
    start: int  # the address of its inputs, which its outputs follow
    size: int  # of both, in bytes
    outputs: dict[str, DeviceTensor]
    verified_at: int = 0  # how many captures there had been when it last agreed with a plain run


class CudaGraphs:
    """For one thread, since ONNX Runtime keeps a graph for the thread that captured it.

    The graphs run one at a time, so they share one buffer for inputs and outputs. Their other
    tensors lie in the session's arena, which must not shrink until they are forgotten.
    """

    def __init__(
        self,
        card: Card,
        pinned: tuple[PinnedBuffer, PinnedBuffer],
        buffer_bytes: int,
        tolerance: float,
        report: Callable[[GraphEvent], None],
    ) -> None:
        """With a `tolerance` of 0, a graph must give the same bits as a plain run."""
        self._card, (self._pinned_inputs, self._pinned_outputs) = card, pinned
        self._buffer_bytes, self._tolerance, self._report = buffer_bytes, tolerance, report
        self._buffer: DeviceBuffer | None = None
        self._graphs: dict[Key, _Graph] = {}
        self._seen: dict[Key, None] = {}  # oldest first
        self._dropped: set[Key] = set()
        self.captures = 0  # so far, which also numbers them

    def __len__(self) -> int:
        return len(self._graphs)

    @property
    def is_full(self) -> bool:
        return len(self._graphs) + len(self._dropped) >= MAX_GRAPHS

    def replay(self, feeds: Feeds, names: Sequence[str]) -> Outputs | None:
        """The outputs, if these shapes have a graph that was verified since the last capture."""
        graph = self._graphs.get(_key(feeds))
        if graph is None or graph.verified_at != self.captures:
            return None
        outputs = self._replay(graph, feeds, names)
        self._report("replayed")
        return outputs

    def learn(
        self, session: Session, feeds: Feeds, names: Sequence[str], plain: PlainRun
    ) -> Outputs:
        """Answer with a plain run, and take these shapes one step nearer to a replay.

        They are noted the first time, captured the second, and verified the third. The third
        run usually has other inputs, so stale results from the capture can't pass the check.
        """
        key = _key(feeds)
        if key in self._graphs:
            outputs = self._verify(key, feeds, plain)
        elif key in self._seen and key not in self._dropped and not self.is_full:
            outputs = plain(session.output_names)
            self._capture(session, key, feeds, outputs)
        else:
            outputs = plain(names)
            self._seen[key] = None
            if len(self._seen) > _REMEMBERED_SHAPES:
                del self._seen[next(iter(self._seen))]
        return {name: outputs[name] for name in names}

    def forget(self) -> None:
        """No graph so far is replayed again. Its shapes may be captured anew."""
        self._graphs.clear()
        self._buffer = None

    def _capture(self, session: Session, key: Key, feeds: Feeds, expected: Outputs) -> None:
        size = lay_out(feeds)[1] + lay_out(expected)[1]
        if size > self._buffer_bytes or not any(array.size for array in expected.values()):
            del self._seen[key]
            return
        self.captures += 1
        try:
            self._buffer = self._buffer or self._card.allocate(self._buffer_bytes)
            inputs, end = lay_out(_in_order(feeds), start := self._buffer.address)
            outputs, _ = lay_out(expected, end)
            graph = _Graph(session.graph(self.captures, inputs, outputs), start, size, outputs)
            with CAPTURE_LOCK, _without_garbage_collection():
                self._replay(graph, feeds, ())
        except (SessionFailure, OutOfMemory) as failure:
            self._card.check()
            self._drop(key, f"its capture failed ({failure})")
            return
        self._graphs[key] = graph
        self._report("captured")

    def _verify(self, key: Key, feeds: Feeds, plain: PlainRun) -> Outputs:
        graph = self._graphs[key]
        names = list(graph.outputs)
        self._card.fill(graph.start, graph.size, _POISON)
        # The replay goes first, or it could find the right values in the arena.
        try:
            replayed = self._replay(graph, feeds, names)
        except SessionFailure as failure:
            self._card.check()
            self._drop(key, f"its replay failed ({failure})")
            return plain(names)
        expected = plain(names)
        if wrong := [name for name in names if not self._agree(replayed[name], expected[name])]:
            self._drop(key, f"its output {wrong[0]!r} differs from a plain run's")
        else:
            graph.verified_at = self.captures
        return expected

    def _replay(self, graph: _Graph, feeds: Feeds, names: Sequence[str]) -> Outputs:
        block, _ = self._pinned_inputs.holding(_in_order(feeds))
        self._card.upload(graph.start, block)
        graph.launch()
        return self._pinned_outputs.fetched({name: graph.outputs[name] for name in names})

    def _agree(self, actual: Array, expected: Array) -> bool:
        if actual.shape != expected.shape:
            return False
        if actual.tobytes() == expected.tobytes():
            return True
        if not self._tolerance or expected.dtype.kind in "biu":
            return False
        actual, expected = actual.astype(float), expected.astype(float)
        finite = np.isfinite(expected)
        error = np.linalg.norm(actual[finite] - expected[finite])
        is_close = error <= self._tolerance * np.linalg.norm(expected[finite])
        return bool(is_close) and np.array_equal(actual[~finite], expected[~finite], equal_nan=True)

    def _drop(self, key: Key, reason: str) -> None:
        self._graphs.pop(key, None)
        self._dropped.add(key)
        shapes = ", ".join(sorted(f"{name!r} {list(shape)}" for name, _, shape in key))
        log.warning("the CUDA graph for %s is dropped, since %s", shapes, reason)
        self._report("dropped")


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """It runs on any thread, and could end an old session, which frees memory on the card."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _key(feeds: Feeds) -> Key:
    return frozenset((name, array.dtype, array.shape) for name, array in feeds.items())


def _in_order(feeds: Feeds) -> Feeds:
    return {name: feeds[name] for name in sorted(feeds)}
