"""A worker's loop: it holds one model version, and runs a batch or a step at a time."""

import json
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fuseline_planner.bounds.checking import PastTheTable
from fuseline_planner.contract.errors import DeviceLost, OutOfMemory
from fuseline_planner.runtime.failures import DeviceFull, OverDeviceLimit
from fuseline_service.errors import ServiceError
from fuseline_service.processes.frames import Failed, Frame
from fuseline_service.processes.parent import Parent
from fuseline_service.tensors.raw_codec import pack, unpack
from fuseline_service.worker.abandoned import AbandonedRuns
from fuseline_service.worker.admission import TooLittleFree
from fuseline_service.worker.generation.generator import Generator
from fuseline_service.worker.generation.loading import load_generator
from fuseline_service.worker.limits import (
    device_full,
    out_of_memory,
    over_device_limit,
    response_too_large,
)
from fuseline_service.worker.messages import (
    Exit,
    InvalidRows,
    Load,
    Loaded,
    NoDeviceRoom,
    Rest,
    Run,
    RunResult,
)
from fuseline_service.worker.runner import Runner, Stop
from fuseline_service.worker.step_messages import Cancel, Generate
from fuseline_service.worker.warming import warm_up_inputs
from fuseline_service.worker.watchdog import Watchdog

log = logging.getLogger(__name__)

_BRIEF_SECONDS = 0.005  # a run this short has not touched much memory
_WARM_UP_SECONDS = 60
_ORDER = Run | Rest | Generate | Cancel

ReadSample: TypeAlias = Callable[[], Mapping[str, ArrayLike]]


def _warm_up(runner: Runner, load: Load, sample: ReadSample) -> str:
    """A model may refuse inputs that we made up, and still be good."""
    stop = Stop()
    (limit := threading.Timer(_WARM_UP_SECONDS, stop.set)).start()
    try:
        inputs = warm_up_inputs(load.warm_up, sample())
        start = time.perf_counter()
        runner.run(inputs, stop=stop, fall_back=False)
    except DeviceLost:
        raise
    except Exception as error:
        return f"is cold, since its first run failed ({error}); upload a sample to warm it up"
    finally:
        limit.cancel()
    return f"is warm, after a first run of {(time.perf_counter() - start) * 1000:.1f} ms"


def _run(runner: Runner, request: Frame[Run], stop: Stop, limit: int) -> Frame[RunResult]:
    inputs = unpack(request.message.inputs, request.buffers)
    start = time.perf_counter()
    result = runner.run(inputs, request.message.outputs, stop, fall_back=request.message.fall_back)
    seconds = time.perf_counter() - start
    request.buffers.clear()  # freed before the service makes room for the answer
    tensors = {name: out for name, out in result.outputs.items() if isinstance(out, np.ndarray)}
    others = {n: json.dumps(out).encode() for n, out in result.outputs.items() if n not in tensors}
    headers, buffers = pack(tensors)
    if (size := sum(map(len, (*buffers, *others.values())))) > limit:
        raise response_too_large(size, limit)
    events = tuple(runner.graph_events)
    runner.graph_events.clear()
    return Frame(RunResult(headers, others, seconds, result.fallback, events), buffers)


def _explain(error: Exception, load: Load, stopped_for_memory: bool) -> InvalidRows | Failed:
    if isinstance(error, PastTheTable):
        return InvalidRows(str(error), list(error.rows))
    if isinstance(error, OverDeviceLimit):
        error = over_device_limit(load.max_device_bytes)
    elif isinstance(error, DeviceFull):
        error = device_full(load.device)
    elif isinstance(error, OutOfMemory | MemoryError) or stopped_for_memory:
        error = out_of_memory(load.max_bytes)
    return Failed.of(error)


def _explain_load(error: Exception, load: Load) -> NoDeviceRoom | Failed:
    if isinstance(error, DeviceFull):
        return NoDeviceRoom(error.missing if isinstance(error, TooLittleFree) else 1)
    if isinstance(error, OverDeviceLimit):
        error = over_device_limit(load.max_device_bytes, loading=True)
    return Failed.of(error)


def _answer(
    parent: Parent, runner: Runner, load: Load, watchdog: Watchdog, request: Frame[Run]
) -> None:
    run, stop = request.message, Stop()
    watchdog.watched = (run, stop)
    try:
        if watchdog.is_due(run):
            raise ServiceError("deadline_exceeded", "the deadline passed before the run began")
        answer = _run(runner, request, stop, load.max_response_bytes)
    except DeviceLost:
        raise
    except Exception as error:
        watchdog.watched = None
        refusal = _explain(error, load, watchdog.too_large == run.ticket)
    else:
        watchdog.watched = None
        parent.send(*answer)
        seconds = answer.message.seconds
        del answer
        if seconds > _BRIEF_SECONDS:
            watchdog.relieve()
        return
    request.buffers.clear()  # the error is gone too, and with it the tensors in its traceback
    watchdog.keep_within_limit()
    parent.send(refusal)


def _serve(
    parent: Parent, runner: Runner, generator: Generator | None, load: Load, watchdog: Watchdog
) -> None:
    """While there are streams, steps and runs take turns."""
    has_run = False  # since the last step
    while True:
        if generator and generator.busy and (has_run or not parent.has_message()):
            parent.send(generator.step())
            has_run = False
            continue
        request = parent.receive(_ORDER)
        if isinstance(request.message, Run):
            _answer(parent, runner, load, watchdog, request)
            has_run = bool(generator and generator.busy)
        elif isinstance(request.message, Rest):
            watchdog.rest(on_gpu=runner.on_gpu)
        elif generator:
            generator.take(request.message)


def load_and_serve(
    parent: Parent, load: Load, source: Callable[[], Path], sample: ReadSample
) -> None:
    """`source` lays out the uploaded model, and is called only if a request needs that."""
    try:
        _load_and_serve(parent, load, source, sample)
    except DeviceLost as fault:
        log.error("the device is lost: %s", fault)
        os._exit(Exit.DEVICE_LOST)


def _load_and_serve(
    parent: Parent, load: Load, source: Callable[[], Path], sample: ReadSample
) -> None:
    watchdog = Watchdog(AbandonedRuns(load.abandoned), load.max_bytes)
    try:
        generating = load_generator(load)
        generator, weights, device_bytes = generating or (None, None, load.max_device_bytes)
        runner = Runner(
            Path(load.built),
            cache(source),
            threads=load.threads,
            device=load.device,
            our_kernels=load.our_kernels,
            max_device_bytes=device_bytes,
            weights=weights,
        )
        loaded = Loaded(_warm_up(runner, load, sample), generator.capability if generator else None)
    except DeviceLost:
        raise
    except Exception as error:
        parent.send(_explain_load(error, load))
        return
    watchdog.loaded(lambda: runner.trim(warm_up_inputs(load.warm_up, {})))
    parent.send(loaded)
    _serve(parent, runner, generator, load, watchdog)
