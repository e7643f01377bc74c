"""Times a built model beside its source, at shapes that the user chooses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fuseline_planner.errors import InvalidInput
from fuseline_planner.graph.capture import capture
from fuseline_planner.loading.load import load_model
from fuseline_planner.plan import Plan, Speedup
from fuseline_planner.probes.model_inputs import model_inputs
from fuseline_planner.probes.requests import Requests
from fuseline_planner.probes.sizes import Sizer
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Feeds, Placement, Session
from fuseline_planner.tuning.model import lap, small_and_large

_RACE_SECONDS = 5.0


def bench(
    model: Path, built: Path, shapes: Mapping[str, Sequence[int]], *, threads: int, device: int = 0
) -> tuple[Speedup, ...]:
    """Inputs that `shapes` leaves out follow the others. With none, it takes those of tuning."""
    graph = capture(load_model(model))
    names = [value.name or "" for value in graph.model.graph.inputs]
    if unknown := [name for name in shapes if name not in names]:
        raise InvalidInput(f"there is no input '{unknown[0]}'; the model has {', '.join(names)}")
    runtime = Plan.model_validate_json((built / "plan.json").read_bytes()).runtime
    placement = replace(Placement.of(runtime, threads=threads, device=device), shares_cores=True)
    sizer = Sizer(graph)
    try:
        stock = Session(model, replace(placement, ort_fusions=True))
        planned = Session(built / "model.onnx", placement, our_kernels=True)
        requests: Sequence[Feeds | None]
        if shapes:
            requests = [model_inputs(graph, sizer.read(shapes), np.random.default_rng(0), shapes)]
        else:
            requests = small_and_large(Requests(graph, sizer, stock), placement.provider)
        laps = [lap(planned, stock, f, _RACE_SECONDS) for f in requests if f is not None]
    except SessionFailure as failure:
        raise InvalidInput(f"the model can't run these shapes: {failure}") from failure
    if not laps:
        raise InvalidInput("the model ran on no generated input; give the shape of each input")
    return tuple(one.speedup for one in laps)
