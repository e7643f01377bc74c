"""Runs requests on a built model, and on its source where the built one can't take them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fuseline_planner.bounds.checking import check_tables
from fuseline_planner.bounds.explain import explain_sizes
from fuseline_planner.contract.bounds import Bounds
from fuseline_planner.contract.errors import InvalidInput, OutOfMemory
from fuseline_planner.contract.graph_events import GraphEvent
from fuseline_planner.contract.plan import Plan
from fuseline_planner.runtime.card_session import CardSession
from fuseline_planner.runtime.failures import Cause, SessionFailure
from fuseline_planner.runtime.ort_values import Held
from fuseline_planner.runtime.padding import zeroed
from fuseline_planner.runtime.sessions import Feeds, Outputs, Session, SessionSettings, Stop
from fuseline_service.worker.admission import check_room
from fuseline_service.worker.buckets import Buckets
from fuseline_service.worker.limits import weight_bytes
from fuseline_service.worker.standby import Standby

__all__ = ["Result", "Runner", "Stop"]

# At int8 the source may be four times the size of the built model, so it stays only for a burst.
_INT8_IDLE_SECONDS = 5


class Result(NamedTuple):
    outputs: Outputs
    fallback: Cause | None = None  # why the source model served the request, if it did


class Runner:
    """`source` is called only when a request needs that model.

    On the CPU it is safe to share between threads. On a card it is for the thread that makes it.
    """

    def __init__(
        self,
        built: Path,
        source: Callable[[], Path],
        *,
        threads: int,
        device: int = 0,
        idle_seconds: float = 300,
        our_kernels: bool = True,
        max_device_bytes: int = 0,
        weights: Held | None = None,
    ) -> None:
        """Without `our_kernels`, the source model serves every request.

        `weights` are those of the built model that are loaded already.
        """
        # A build leaves this where ONNX Runtime can't run the upload as the plan means it.
        if (loadable := built / "source.onnx").exists():
            source = loadable.absolute
        plan = Plan.model_validate_json((built / "plan.json").read_bytes())
        settings = SessionSettings.of(plan, threads=threads, device=device)
        settings = replace(settings, shares_cores=True)  # with other models, and with the server
        self._padding = plan.padding
        self._bounds = Bounds.read(built)
        self.graph_events: list[GraphEvent] = []  # for the caller to count, and to clear
        # Nothing has verified ONNX Runtime's fusions on the source model, so they stay off.
        literal = settings.literal()
        model, own = built / "model.onnx", settings
        if not our_kernels:
            model, own = source(), replace(literal, frugal=False)
        self.on_gpu = own.provider == "cuda"
        self._session: Session | CardSession
        self._buckets: Buckets | None = None
        if self.on_gpu:
            if weights is None:
                check_room(device, weight_bytes(built), max_device_bytes)
            graphs = our_kernels and bool(plan.placement and plan.placement.cuda_graphs)
            self._session = CardSession(
                model,
                replace(own, cuda_graphs=graphs, max_device_bytes=max_device_bytes),
                our_kernels=our_kernels,
                tolerance=plan.verification.tolerance,
                report=self.graph_events.append,
                weights=weights,
            )
            if self._session.captures and plan.batching.enabled:
                self._buckets = Buckets(self._session.input_names, plan.padding, self._bounds)
        else:
            self._session = Session(model, own, our_kernels=our_kernels, weights=weights)
        if max_device_bytes:  # a second copy of the weights would be outside the limit
            literal = replace(literal, provider="cpu")
        if plan.options.precision == "int8":
            idle_seconds = min(idle_seconds, _INT8_IDLE_SECONDS)
        self._source = None
        if our_kernels:
            kind = CardSession if literal.provider == "cuda" else Session
            self._source = Standby(lambda: kind(source(), literal), idle_seconds)

    def run(
        self,
        inputs: Feeds,
        outputs: Sequence[str] | None = None,
        stop: Stop | None = None,
        *,
        fall_back: bool = True,
    ) -> Result:
        """Raises `InvalidInput`, `OutOfMemory`, `Terminated` or `DeviceLost`."""
        if self._buckets and (padded := self._buckets.pad(inputs)):
            with suppress(SessionFailure):  # retry unpadded, so errors name the real shapes
                answers = self._session.run(padded.inputs, outputs, stop)
                return Result(self._buckets.cut(padded, answers))
        if self.on_gpu:  # where Gather answers an index past its table with zeros, and no error
            check_tables(self._bounds, inputs, failed=False)
        try:
            answers = self._session.run(inputs, outputs, stop)
        except OutOfMemory:
            # ORT's arena next grows by the size last asked of it, even if that failed, so trim it.
            if not self.on_gpu:  # a `CardSession` has trimmed itself already
                self._session.trim(inputs)
            raise
        except SessionFailure as failure:
            check_tables(self._bounds, inputs, failed=True)
            if self._source is None or not fall_back:
                raise self._refusal(inputs, failure) from failure
            try:
                with self._source.use() as source:
                    answers = source.run(inputs, outputs, stop)
            except SessionFailure as verdict:
                raise self._refusal(inputs, verdict) from verdict
            return Result(_plain(zeroed(answers, inputs, self._padding)), failure.cause)
        if self._source is None:
            return Result(_plain(zeroed(answers, inputs, self._padding)), "execution")
        return Result(_plain(answers))

    def trim(self, inputs: Feeds) -> None:
        """Give back the memory that large requests left. Any inputs of the right form will do."""
        self._session.trim(inputs)
        if self._source and self.on_gpu:
            self._source.trim(inputs)

    def close(self) -> None:
        if self._source:
            self._source.unload()

    def _refusal(self, inputs: Feeds, failure: SessionFailure) -> InvalidInput:
        shapes = {name: np.shape(array) for name, array in inputs.items()}
        reasons = [explain_sizes(self._bounds.for_request(inputs), shapes)]
        # A guard's own text is in the planner's terms, which a client can't act on.
        if failure.cause != "guard":
            reasons.append(str(failure))
        told = "; ".join(filter(None, reasons)) or "their sizes are past a kernel's limits"
        listed = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
        return InvalidInput(f"the model can't run these inputs ({listed}): {told}")


def _plain(outputs: Outputs) -> Outputs:
    """Tensors stay arrays; sequences and maps become what JSON can hold."""

    def unpack(item: Any) -> Any:
        return item.tolist() if isinstance(item, np.ndarray) else item

    return {
        name: [*map(unpack, value)] if isinstance(value, list) else value
        for name, value in outputs.items()
    }
