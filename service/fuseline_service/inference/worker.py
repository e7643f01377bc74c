"""The service's end of a worker."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass

from fuseline_service.errors import ServiceError
from fuseline_service.inference.abandoned import AbandonedRuns
from fuseline_service.inference.messages import Load, Loaded, Ran, Run
from fuseline_service.inference.raw_tensors import Array, pack, unpack
from fuseline_service.processes.child import Child, ChildLost, spawn
from fuseline_service.processes.frames import Failed

_LOAD_SECONDS = 600
_ANSWER = Ran | Failed


class WorkerLost(ServiceError):
    def __init__(self, how: str) -> None:
        super().__init__("worker_lost", f"the model's worker {how}; it will be started again")


@dataclass(frozen=True)
class Outputs:
    tensors: dict[str, Array]
    collections: dict[str, bytes]  # sequences and maps, as JSON
    compute_seconds: float
    fallback: str | None


class Worker:
    """It answers its runs in the order in which they were sent."""

    def __init__(self, child: Child, abandoned: AbandonedRuns, loaded: Loaded) -> None:
        self._child = child
        self._abandoned = abandoned
        self._ticket = 0
        self.lost = child.lost
        self.warm_up = loaded.warm_up

    def send(
        self, inputs: Mapping[str, Array], outputs: list[str], deadline: float, *, fall_back: bool
    ) -> int:
        """Returns the run's ticket."""
        layouts, buffers = pack(inputs)
        with suppress(ChildLost):  # `receive` tells of it
            self._child.send(Run(self._ticket + 1, layouts, outputs, deadline, fall_back), buffers)
        self._ticket += 1
        return self._ticket

    def abandon(self, ticket: int) -> None:
        """The run is skipped or stopped. It is still answered."""
        self._abandoned.add(ticket)

    async def receive(self) -> Outputs | ServiceError:
        try:
            answer, buffers = await self._child.receive(_ANSWER)
        except ChildLost:
            raise WorkerLost(f"ended ({await self._child.ending()})") from None
        if isinstance(answer, Failed):
            return answer.error()
        tensors = unpack(answer.tensors, buffers)
        return Outputs(tensors, answer.collections, answer.seconds, answer.fallback)


@asynccontextmanager
async def start_worker(load: Load) -> AsyncIterator[Worker]:
    with closing(AbandonedRuns(load.abandoned)) as abandoned:
        abandoned.reserve()
        async with spawn("fuseline_service.inference.worker_process") as child:
            yield Worker(child, abandoned, await _load(child, load))


async def _load(child: Child, load: Load) -> Loaded:
    try:
        child.send(load)
        async with asyncio.timeout(_LOAD_SECONDS):
            answer: Loaded | Failed = (await child.receive(Loaded | Failed)).message
    except ChildLost:
        message = f"the model's worker ended while it was loading ({await child.ending()})"
        raise ServiceError("worker_lost", message) from None
    except TimeoutError:
        message = f"the model did not load in {_LOAD_SECONDS} s"
        raise ServiceError("worker_lost", message) from None
    if isinstance(answer, Failed):
        raise answer.error()
    return answer
