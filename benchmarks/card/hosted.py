"""Whole models under the test host, beside PyTorch. Any card can do this, with any build of ORT."""

import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from benchmarks.card.checks import build_without_defect
from benchmarks.card.jobs import Result
from benchmarks.card.machine import Machine
from benchmarks.card.models import Model, Oracle, distance, require_within
from benchmarks.card.onnx_layers import OUTPUT
from benchmarks.conformance.cuda_host import Card
from benchmarks.conformance.cuda_model_host import HostedModel, Request
from fuseline_planner.contract.options import Options
from fuseline_planner.runtime.sessions import Feeds, Outputs
from fuseline_planner.tuning.events import timed_stream
from fuseline_planner.tuning.timing import time_interleaved

if TYPE_CHECKING:
    from benchmarks.card.torch_layers import TorchLayers

Run = Callable[[], object]

_RACE_SECONDS = 1.0
_NODE_REPEATS = 5


@contextmanager
def _hosted(machine: Machine, model: Model) -> Iterator[tuple[HostedModel, float]]:
    """With its tolerance. Its kernels have their default configurations, and are not verified."""
    card = Card(machine.device, timed_stream(machine.device).handle)
    with tempfile.TemporaryDirectory() as scratch, closing(card):
        source, built = model.save(machine, Path(scratch)), Path(scratch, "built")
        plan = build_without_defect(machine.offline(), source, built, Options(tuning="off"))
        yield HostedModel(built / "model.onnx", card), plan.verification.tolerance


def check(machine: Machine, model: Model) -> Result:
    """A replay on new inputs gives the CPU's answer, and the very bits of a plain run."""
    errors = {}
    with tempfile.TemporaryDirectory() as scratch, _hosted(machine, model) as (hosted, tolerance):
        oracle = Oracle(model, machine, Path(scratch))
        pairs = zip(model.requests(machine), model.requests(machine, seed=1), strict=True)
        for (batch, first), (_, second) in pairs:
            request = Request(hosted, first)
            plain = request.outputs()
            require_within(oracle.error(first, plain), tolerance, f"a plain run of {batch}")
            replay = request.captured()
            request.feed(second)
            replay()
            error = oracle.error(second, request.outputs())
            errors[batch] = require_within(error, tolerance, f"a replay of {batch}")
            request.feed(first)
            replay()
            np.testing.assert_equal(request.outputs(), plain, "a replay and a plain run differ")
    return {"error_by_batch": errors, "tolerance": tolerance, "nodes": len(request.runs)}


def race(machine: Machine, model: Model) -> Result:
    """Tensors stay on the card on both sides, and each run is waited for."""
    laps, result = {}, {}
    with _hosted(machine, model) as (hosted, tolerance):
        peer = _peer(machine, model)
        for batch, feeds in model.requests(machine):
            request = Request(hosted, feeds)
            runs = {"plain": request.run, "replayed": request.captured()}
            if peer:
                try:
                    answer, theirs = _peer_runs(machine, peer, feeds)
                except RuntimeError:  # our own times are still worth having
                    peer, result["pytorch_failed"] = None, traceback.format_exc(limit=-2)
                else:
                    # Each of the two may be as far from the right answer as the tolerance.
                    error = distance(request.outputs(), answer)
                    result["error_from_pytorch"] = require_within(error, 2 * tolerance, "PyTorch")
                    runs |= theirs
            times = time_interleaved(list(runs.values()), _RACE_SECONDS)
            taken = {name: each.milliseconds for name, each in zip(runs, times, strict=True)}
            laps[batch] = scores(taken) | {"us_by_kernel": _by_kernel(machine, request)}
    return result | machine.reportable({"by_batch": laps})


def scores(milliseconds: dict[str, float]) -> Result:
    """A plain run pays for the test host's Python on each node, so only the replay is compared."""
    speeds = {
        f"speed_over_{name}": round(taken / milliseconds["replayed"], 3)
        for name, taken in milliseconds.items()
        if name.startswith("pytorch")
    }
    return {f"{name}_ms": taken for name, taken in milliseconds.items()} | speeds


def _by_kernel(machine: Machine, request: Request) -> dict[str, float]:
    """Where the time goes: each node alone, timed as the tuner times it."""
    stream, totals = timed_stream(machine.device), Counter[str]()
    for name, run in request.runs:
        totals[name.rpartition("/")[2]] += stream.seconds(run.compute, _NODE_REPEATS)
    return {name: round(seconds * 1e6, 1) for name, seconds in totals.most_common()}


def _peer(machine: Machine, model: Model) -> "TorchLayers | None":
    if (device := machine.torch_device()) is None:
        return None
    from benchmarks.card.torch_layers import TorchLayers

    return TorchLayers(model.network(machine), model.dtype, device)


def _peer_runs(
    machine: Machine, peer: "TorchLayers", feeds: Feeds
) -> tuple[Outputs, dict[str, Run]]:
    from benchmarks.card import peers

    forward = peer.bound(feeds)
    answer = {OUTPUT: forward().float().cpu().numpy()}
    if not machine.from_gpu:
        return answer, {"pytorch_eager": forward}
    return answer, {
        "pytorch_eager": peers.awaited(forward, machine.device),
        "pytorch_graph": peers.replayed(forward, 1, machine.device),
    }
