"""The child that holds one model version in ONNX Runtime, and runs one request at a time."""

import json
import math
import threading
import time
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fuseline_service.inference.messages import Load, Loaded, Ran, Run
from fuseline_service.inference.raw_tensors import pack, unpack
from fuseline_service.processes.frames import Failed, Frame
from fuseline_service.processes.parent import Parent

if TYPE_CHECKING:
    from fuseline_planner.runtime.runner import Runner, Stop

_TICK_SECONDS = 0.05


class _Alarm:
    """Stops a run that is past its deadline. It polls, so that setting it wakes no thread."""

    def __init__(self) -> None:
        self.set_for: tuple[float, Stop | None] = (math.inf, None)
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            deadline, stop = self.set_for
            if stop and time.monotonic() > deadline:
                stop.set()


def _check_out_source(load: Load) -> Path:
    from fuseline_service.store.folder import Folder
    from fuseline_service.store.uploads import Uploads

    uploads = Uploads(Folder(Path(load.store)))
    return uploads.check_out_model(uploads.get(load.upload), Path(load.source), link=True)


def _run(runner: "Runner", request: Frame[Run], stop: "Stop") -> Frame[Ran]:
    inputs = unpack(request.message.inputs, request.buffers)
    start = time.perf_counter()
    result = runner.run(inputs, request.message.outputs, stop)
    seconds = time.perf_counter() - start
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
    except Exception as error:
        parent.send(Failed.of(error))
        return
    parent.send(Loaded())
    alarm = _Alarm()
    while True:
        request, stop = parent.receive(Run), Stop()
        alarm.set_for = (request.message.deadline, stop)
        try:
            parent.send(*_run(runner, request, stop))
        except DeviceLost:
            raise  # only a new process gets a working context
        except Exception as error:
            parent.send(Failed.of(error))
        alarm.set_for = (math.inf, None)
        del request


if __name__ == "__main__":
    main()
