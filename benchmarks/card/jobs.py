"""Runs jobs in worker processes, so that a crash or a hang costs one job and the clock is kept."""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from typing import Any, Self, TypeAlias

Result: TypeAlias = dict[str, Any]
Job: TypeAlias = Callable[[], Result]

_MOST_WORKERS = 16  # each has a context on the card


@dataclass(frozen=True)
class Phase:
    name: str
    share: float  # of the time budget
    jobs: Mapping[str, Job]  # in the order in which they matter
    alone: bool = False  # its jobs take times, so they run one after another
    few: bool = False  # its jobs are few and compile much, so each may use every core

    def only(self, wanted: Callable[[str], object]) -> Self:
        return replace(self, jobs={name: job for name, job in self.jobs.items() if wanted(name)})


def _serve(pipe: Connection, cores: list[int]) -> None:
    os.setsid()
    os.sched_setaffinity(0, cores)  # the compiler starts a child for each core that it sees
    with contextlib.suppress(EOFError):
        while True:
            job = pipe.recv()
            try:
                pipe.send({"status": "passed", **job()})
            except Exception:
                pipe.send({"status": "failed", "cause": traceback.format_exc(limit=-3)})


class _Worker:
    def __init__(self, cores: list[int]) -> None:
        self.cores = cores
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(
            target=_serve, args=(theirs, cores)
        )
        self.process.start()
        theirs.close()

    def begin(self, name: str, job: Job) -> None:
        self.job, self.began = name, time.monotonic()
        self.pipe.send(job)

    def result(self, longest: float) -> Result | None:
        try:
            if self.pipe.poll():
                return {**self.pipe.recv(), "job_seconds": round(time.monotonic() - self.began, 1)}
        except (EOFError, ConnectionError):
            self.end()
            return {"status": "failed", "cause": f"it ended with status {self.process.exitcode}"}
        if time.monotonic() - self.began > longest:
            return {"status": "out_of_time", "cause": f"it did not end in {longest:.0f} s"}
        return None

    def end(self) -> None:
        if self.pipe.closed:
            return
        self.pipe.close()
        with contextlib.suppress(ProcessLookupError):  # it has no group until it has started
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join(5)


def run(phase: Phase, seconds: float, longest: float) -> Iterator[tuple[str, Result]]:
    """A result for each job, of which none takes more than `longest`, nor all than `seconds`."""
    deadline, waiting = time.monotonic() + seconds, deque(phase.jobs.items())
    cores = sorted(os.sched_getaffinity(0))
    count = min(1 if phase.alone else len(cores), _MOST_WORKERS, len(waiting))
    busy: list[_Worker] = []
    try:
        for index in range(count):
            busy.append(_Worker(cores if phase.few else cores[index::count]))
            busy[-1].begin(*waiting.popleft())
        while busy and time.monotonic() < deadline:
            wait([worker.pipe for worker in busy], 0.2)
            for worker in list(busy):
                if (result := worker.result(longest)) is None:
                    continue
                yield worker.job, result
                # A fault on a card spoils all that its process does afterwards.
                if result["status"] != "passed" or not waiting:
                    worker.end()
                    busy.remove(worker)
                    if not waiting:
                        continue
                    busy.append(worker := _Worker(worker.cores))
                worker.begin(*waiting.popleft())
    finally:
        for worker in busy:
            worker.end()
    for name in [*(worker.job for worker in busy), *(name for name, _ in waiting)]:
        yield name, {"status": "out_of_time"}
