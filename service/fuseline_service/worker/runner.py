"""Runs requests on a built model, and on its source where the built one can't take them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fuseline_planner.bounds.explain import explain_sizes
from fuseline_planner.contract.bounds import Bounds
from fuseline_planner.contract.errors import InvalidInput, OutOfMemory
from fuseline_planner.contract.plan import Plan
from fuseline_planner.runtime.failures import Cause, SessionFailure
from fuseline_planner.runtime.padding import zeroed
from fuseline_planner.runtime.sessions import Feeds, Outputs, Session, SessionSettings, Stop
from fuseline_service.worker.standby import Standby
from fuseline_service.worker.tables import check_tables

__all__ = ["Result", "Runner", "Stop"]


class Result(NamedTuple):
    outputs: Outputs
    fallback: Cause | None = None  # why the source model served the request, if it did


class Runner:
    """Safe to share between threads. `source` is called only when a request needs that model."""

    def __init__(
        self,
        built: Path,
        source: Callable[[], Path],
        *,
        threads: int,
        device: int = 0,
        idle_seconds: float = 300,
        our_kernels: bool = True,
    ) -> None:
        """Without `our_kernels`, the source model serves every request."""
        # A build leaves this where ONNX Runtime can't load the upload as it is.
        if (loadable := built / "source.onnx").exists():
            source = loadable.absolute
        plan = Plan.model_validate_json((built / "plan.json").read_bytes())
        settings = SessionSettings.of(plan, threads=threads, device=device)
        settings = replace(settings, shares_cores=True)  # with other models, and with the server
        self._padding = plan.padding
        self._bounds = Bounds.read(built)
        self.on_gpu = settings.provider == "cuda"
        # Nothing has verified ONNX Runtime's fusions on the source model, so they stay off.
        literal, self._source = settings.literal(), None
        if our_kernels:
            self._session = Session(built / "model.onnx", settings, our_kernels=True)
            self._source = Standby(lambda: Session(source(), literal), idle_seconds)
        else:
            self._session = Session(source(), replace(literal, frugal=False))

    def run(
        self,
        inputs: Feeds,
        outputs: Sequence[str] | None = None,
        stop: Stop | None = None,
        *,
        fall_back: bool = True,
    ) -> Result:
        """Raises `InvalidInput`, `OutOfMemory`, `Terminated` or `DeviceLost`."""
        if self.on_gpu:  # where Gather answers an index past its table with zeros, and no error
            check_tables(self._bounds, inputs, failed=False)
        try:
            answers = self._session.run(inputs, outputs, stop)
        except OutOfMemory:
            # An arena's next step is as large as the last request to it, even one that was refused.
            self._session.trim(inputs)
            raise
        except SessionFailure as failure:
            check_tables(self._bounds, inputs, failed=True)
            if self._source is None or not fall_back:
                raise self._refusal(inputs, failure) from failure
            with self._source.use() as source:
                try:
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
