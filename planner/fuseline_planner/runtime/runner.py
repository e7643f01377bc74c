"""Runs requests on a built model, and on its source where the built one can't take them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fuseline_planner.errors import InvalidInput
from fuseline_planner.plan import Plan
from fuseline_planner.runtime.failures import Cause, SessionFailure
from fuseline_planner.runtime.padding import zeroed
from fuseline_planner.runtime.sessions import Feeds, Outputs, Placement, Session, Stop
from fuseline_planner.runtime.standby import Standby

__all__ = ["Result", "Runner", "Stop"]


@dataclass(frozen=True)
class Result:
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
    ) -> None:
        plan = Plan.model_validate_json((built / "plan.json").read_bytes())
        placement = Placement.of(plan.runtime, threads=threads, device=device)
        placement = replace(placement, shares_cores=True)  # with other models, and with the server
        self._padding = plan.padding
        self._planned = Session(built / "model.onnx", placement, our_kernels=True)
        # Nothing has verified ONNX Runtime's fusions on a request like these, so they stay off.
        self._source = Standby(lambda: Session(source(), placement.literal()), idle_seconds)

    def run(
        self,
        inputs: Feeds,
        outputs: Sequence[str] | None = None,
        stop: Stop | None = None,
        *,
        fall_back: bool = True,
    ) -> Result:
        """Raises `InvalidInput`, `OutOfMemory`, `Terminated` or `DeviceLost`."""
        try:
            return Result(_plain(self._planned.run(inputs, outputs, stop)))
        except SessionFailure as failure:
            if not fall_back:
                raise InvalidInput(str(failure)) from failure
            cause, expected = failure.cause, str(failure)
        with self._source.use() as source:
            try:
                answers = zeroed(source.run(inputs, outputs, stop), inputs, self._padding)
                return Result(_plain(answers), cause)
            except SessionFailure as failure:
                reasons = _unequal_axes(source.input_shapes, inputs)
                reasons += [expected] if cause == "guard" and not reasons else []
                shapes = ", ".join(f"{name} {list(np.shape(a))}" for name, a in inputs.items())
                raise InvalidInput(
                    f"the model can't run these inputs ({shapes}): "
                    + "; ".join([*reasons, str(failure)])
                ) from failure

    def close(self) -> None:
        self._source.unload()


def _unequal_axes(declared: Mapping[str, Sequence[int | str | None]], inputs: Feeds) -> list[str]:
    first: dict[str, tuple[str, int]] = {}
    reasons = []
    for name, array in inputs.items():
        for axis, size in zip(declared.get(name, ()), np.shape(array), strict=False):
            if isinstance(axis, str):
                other, other_size = first.setdefault(axis, (name, size))
                if size != other_size:
                    reasons.append(f"axis '{axis}' is {other_size} in {other} but {size} in {name}")
    return reasons


def _plain(outputs: Outputs) -> Outputs:
    """Tensors stay arrays; sequences and maps become what JSON can hold."""

    def unpack(item: Any) -> Any:
        return item.tolist() if isinstance(item, np.ndarray) else item

    return {
        name: [*map(unpack, value)] if isinstance(value, list) else value
        for name, value in outputs.items()
    }
