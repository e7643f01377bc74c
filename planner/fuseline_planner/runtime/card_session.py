"""A model as it serves on a card: through pinned memory, from CUDA graphs, and within a limit."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from fuseline_planner.contract.errors import OutOfMemory, UnsupportedModel, quoted
from fuseline_planner.contract.graph_events import GraphEvent
from fuseline_planner.runtime.capturing import why_not_captured
from fuseline_planner.runtime.card import Card, PinnedBuffer
from fuseline_planner.runtime.cuda_graphs import MAX_GRAPHS, CudaGraphs
from fuseline_planner.runtime.cuda_provider import staged_nodes
from fuseline_planner.runtime.failures import DeviceFull, OverDeviceLimit, SessionFailure
from fuseline_planner.runtime.ort_values import Held
from fuseline_planner.runtime.sessions import Feeds, Outputs, Session, SessionSettings, Stop

log = logging.getLogger(__name__)

# A run with larger inputs and outputs is not captured: its launch overhead hardly counts.
_GRAPH_BUFFER_BYTES = 32 << 20
_KEPT_FOR_GRAPHS_BYTES = 256 << 20  # what an idle model may hold on to, besides its weights
_KEPT_PINNED_BYTES = 8 << 20
# ONNX Runtime frees graphs only with their session, which is opened anew after so many captures.
_CAPTURES_IN_A_SESSION = 4 * MAX_GRAPHS
_RUNS_BEFORE_REPLAY = 3


class CardSession:
    """For one thread. It raises what a `Session` does, with `OutOfMemory` as one of its kinds."""

    def __init__(
        self,
        model: Path,
        settings: SessionSettings,
        *,
        our_kernels: bool = False,
        tolerance: float = 0,
        report: Callable[[GraphEvent], None] = lambda event: None,
        weights: Held | None = None,
        resident: Held | None = None,
    ) -> None:
        """`tolerance` is the error allowed to a replay, unless runs must be deterministic."""
        buffer_bytes = _GRAPH_BUFFER_BYTES
        if settings.cuda_graphs and settings.max_device_bytes:
            buffer_bytes = min(buffer_bytes, settings.max_device_bytes // 16)
            settings = replace(settings, max_device_bytes=settings.max_device_bytes - buffer_bytes)
        self._model, self._settings, self._our_kernels = model, settings, our_kernels
        self._weights, self._resident = weights, resident
        with _short_of_device_memory():
            self._card = Card(settings.device)
            session = self._open()
        self._session: Session | None = session
        self.input_names = frozenset(session.input_shapes)
        self._pinned = PinnedBuffer(self._card), PinnedBuffer(self._card)
        self.captures = self._settings.cuda_graphs and why_not_captured(session) is None
        tolerance = 0 if settings.deterministic else tolerance
        self._graphs = CudaGraphs(self._card, self._pinned, buffer_bytes, tolerance, report)
        self._opened_at = 0  # how many captures there had been
        self._grown_bytes = 0  # what runs have taken from the card since it was last given back

    def run(
        self, feeds: Feeds, names: Sequence[str] | None = None, stop: Stop | None = None
    ) -> Outputs:
        """A run that finds no memory is tried once more, without what earlier runs left."""
        for _ in range(2):
            try:
                with _short_of_device_memory():
                    return self._run(feeds, names, stop)
            except SessionFailure:
                self._card.check()  # cuBLAS and cuDNN report a poisoned context in their own words
                raise
            except OutOfMemory as error:
                shortage = type(error)(*error.args)  # without the tensors in its traceback
            self._give_back(feeds)
        raise shortage

    def prepare(self, feeds: Feeds) -> None:
        """Run these feeds until the next run of their shapes is a replay, if it can be one."""
        for _ in range(_RUNS_BEFORE_REPLAY if self.captures else 1):
            self.run(feeds)

    def trim(self, feeds: Feeds) -> None:
        """Free the memory that runs have left, but keep small graphs. Any feeds will do."""
        for buffer in self._pinned:
            buffer.shrink(_KEPT_PINNED_BYTES)
        # A full set of graphs is dropped, to make room for the shapes of current requests.
        is_modest = self._grown_bytes <= _KEPT_FOR_GRAPHS_BYTES and not self._graphs.is_full
        if self._session and self._graphs and is_modest:
            self._session.trim(feeds, device=False)
        else:
            self._give_back(feeds)

    def _run(self, feeds: Feeds, names: Sequence[str] | None, stop: Stop | None) -> Outputs:
        session = self._session = self._session or self._open()
        names = names or session.output_names
        plain = partial(self._run_plainly, session, feeds, stop)
        if not self.captures:
            return plain(names)
        if stop:
            stop.check()  # a replay does not check the stop flag itself
        if (outputs := self._graphs.replay(feeds, names)) is not None:
            return outputs
        with self._counting_growth():
            # An optional input, which replaces a constant, may be read on the host.
            if feeds.keys() != self.input_names:
                return plain(names)
            return self._graphs.learn(session, feeds, names, plain)

    def _run_plainly(
        self, session: Session, feeds: Feeds, stop: Stop | None, names: Sequence[str]
    ) -> Outputs:
        if not session.is_numeric:
            return session.run(feeds, names, stop)
        inputs, outputs = self._pinned
        return session.run_bound(inputs.holding(feeds)[1], names, stop, outputs.fetched)

    @contextmanager
    def _counting_growth(self) -> Iterator[None]:
        """ONNX Runtime does not tell its arena's size. The card's free memory comes near it."""
        before, _ = self._card.room()
        try:
            yield
        finally:
            self._grown_bytes += max(0, before - self._card.room()[0])

    def _give_back(self, feeds: Feeds) -> None:
        self._graphs.forget()
        self._grown_bytes = 0
        if self._graphs.captures - self._opened_at >= _CAPTURES_IN_A_SESSION:
            self._session, self._opened_at = None, self._graphs.captures
        elif self._session:
            self._session.trim(feeds)

    def _open(self) -> Session:
        try:
            session = Session(
                self._model,
                self._settings,
                our_kernels=self._our_kernels,
                weights=self._weights,
                resident=self._resident,
            )
        except SessionFailure as failure:
            if not self._settings.cuda_graphs:
                raise
            log.info("the model runs without CUDA graphs: %s", failure)
            self._settings = replace(self._settings, cuda_graphs=False)
            self.captures = False
            return self._open()
        if staged := staged_nodes(session):
            raise UnsupportedModel(
                f"ONNX Runtime put the node {quoted(staged[0])} on the host, where each run would"
                " copy its tensors to the card and back; replan the model"
            )
        return session


@contextmanager
def _short_of_device_memory() -> Iterator[None]:
    try:
        yield
    except OverDeviceLimit:
        raise
    except OutOfMemory as error:
        raise DeviceFull(*error.args) from error


def open_as_served(
    model: Path, settings: SessionSettings, *, our_kernels: bool = False
) -> Session | CardSession:
    """What a worker would run the model with, from CUDA graphs if it allows them."""
    if settings.provider == "cpu":
        return Session(model, settings, our_kernels=our_kernels)
    return CardSession(model, replace(settings, cuda_graphs=True), our_kernels=our_kernels)
