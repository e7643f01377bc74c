"""The child that holds one model version in ONNX Runtime, and runs one batch at a time."""

import json
import threading
import time
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from fuseline_service.errors import ServiceError
from fuseline_service.inference.abandoned import AbandonedRuns
from fuseline_service.inference.messages import Load, Loaded, Ran, Run
from fuseline_service.inference.raw_tensors import pack, unpack
from fuseline_service.processes.frames import Failed, Frame
from fuseline_service.processes.parent import Parent

if TYPE_CHECKING:
    from fuseline_planner.runtime.runner import Runner, Stop
    from fuseline_service.store.uploads import Uploads

_TICK_SECONDS = 0.05
_WARM_UP_SECONDS = 60


class _Alarm:
    """Stops a run that nobody waits for. It polls, so that setting it wakes no thread."""

    def __init__(self, abandoned: AbandonedRuns) -> None:
        self._abandoned = abandoned
        self.set_for: tuple[Run, Stop] | None = None
        threading.Thread(target=self._watch, daemon=True).start()

    def is_due(self, run: Run) -> bool:
        return time.monotonic() > run.deadline or run.ticket in self._abandoned

    def _watch(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            if (watched := self.set_for) and self.is_due(watched[0]):
                watched[1].set()


def _uploads(load: Load) -> "Uploads":
    from fuseline_service.store.folder import Folder
    from fuseline_service.store.uploads import Uploads

    return Uploads(Folder(Path(load.store)))


def _check_out_source(load: Load) -> Path:
    uploads = _uploads(load)
    return uploads.check_out_model(uploads.get(load.upload), Path(load.source), link=True)


def _first_sample(load: Load) -> Mapping[str, ArrayLike]:
    uploads = _uploads(load)
    upload = uploads.get(load.upload)
    if not upload.samples:
        return {}
    from fuseline_service.building.samples import read_sample

    return read_sample(uploads.check_out_samples(upload, Path(f"{load.source}-samples"))[0], 1)


def _warm_up(runner: "Runner", load: Load) -> str:
    """A model may refuse inputs that we made up, and still be good."""
    from fuseline_planner.runtime.runner import Stop
    from fuseline_planner.runtime.sessions import DeviceLost
    from fuseline_service.inference.warming import warm_up_inputs

    stop = Stop()
    (limit := threading.Timer(_WARM_UP_SECONDS, stop.set)).start()
    try:
        inputs = warm_up_inputs(load.warm_up, _first_sample(load))
        start = time.perf_counter()
        runner.run(inputs, stop=stop, fall_back=False)
    except DeviceLost:
        raise
    except Exception as error:
        return f"is cold, since its first run failed ({error}); a sample would warm it"
    finally:
        limit.cancel()
    return f"is warm, after a first run of {(time.perf_counter() - start) * 1000:.1f} ms"


def _run(runner: "Runner", request: Frame[Run], stop: "Stop") -> Frame[Ran]:
    inputs = unpack(request.message.inputs, request.buffers)
    start = time.perf_counter()
    result = runner.run(inputs, request.message.outputs, stop, fall_back=request.message.fall_back)
    seconds = time.perf_counter() - start
    request.buffers.clear()  # freed before the service makes room for the answer
    tensors = {name: out for name, out in result.outputs.items() if isinstance(out, np.ndarray)}
    others = {n: json.dumps(out).encode() for n, out in result.outputs.items() if n not in tensors}
    layouts, buffers = pack(tensors)
    return Frame(Ran(layouts, others, seconds, result.fallback), buffers)


def main() -> None:
    parent = Parent()
    from fuseline_planner.runtime.runner import Runner, Stop
    from fuseline_planner.runtime.sessions import DeviceLost

    load: Load = parent.receive(Load).message
    try:
        source = cache(partial(_check_out_source, load))
        runner = Runner(Path(load.built), source, threads=load.threads, device=load.device)
        loaded = Loaded(_warm_up(runner, load))
    except Exception as error:
        parent.send(Failed.of(error))
        return
    alarm = _Alarm(AbandonedRuns(load.abandoned))
    parent.send(loaded)
    while True:
        stop, request = Stop(), parent.receive(Run)
        alarm.set_for = (request.message, stop)
        try:
            if alarm.is_due(request.message):
                raise ServiceError("deadline_exceeded", "the deadline passed before the run began")
            parent.send(*_run(runner, request, stop))
        except DeviceLost:
            raise  # only a new process gets a working context
        except Exception as error:
            parent.send(Failed.of(error))
        alarm.set_for = None
        del request


if __name__ == "__main__":
    main()
