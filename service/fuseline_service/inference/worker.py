"""The service's end of a worker."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fuseline_service.errors import ServiceError
from fuseline_service.inference.messages import Load, Loaded, Ran, Run
from fuseline_service.inference.raw_tensors import Array, pack, unpack
from fuseline_service.processes.child import Child, ChildLost, spawn
from fuseline_service.processes.frames import Failed

_LOAD_SECONDS = 600
# A worker stops at a deadline by itself, between two nodes. This is how long it gets to do so.
_GRACE_SECONDS = 30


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
    def __init__(self, child: Child) -> None:
        self._child = child
        self.lost = child.lost

    async def run(
        self, inputs: Mapping[str, Array], outputs: list[str], deadline: float
    ) -> Outputs:
        layouts, buffers = pack(inputs)
        try:
            self._child.send(Run(layouts, outputs, deadline), buffers)
            async with asyncio.timeout(deadline - time.monotonic() + _GRACE_SECONDS):
                answer, buffers = await self._child.receive(Ran | Failed)
        except ChildLost:
            raise await self.epitaph() from None
        except TimeoutError:
            raise WorkerLost("hung") from None
        if isinstance(answer, Failed):
            raise answer.error()
        tensors = unpack(answer.tensors, buffers)
        return Outputs(tensors, answer.collections, answer.seconds, answer.fallback)

    async def epitaph(self) -> WorkerLost:
        return WorkerLost(f"ended ({await self._child.ending()})")


@asynccontextmanager
async def start_worker(load: Load) -> AsyncIterator[Worker]:
    async with spawn("fuseline_service.inference.worker_process") as child:
        try:
            child.send(load)
            async with asyncio.timeout(_LOAD_SECONDS):
                answer = (await child.receive(Loaded | Failed)).message
        except ChildLost:
            message = f"the model's worker ended while it was loading ({await child.ending()})"
            raise ServiceError("worker_lost", message) from None
        except TimeoutError:
            message = f"the model did not load in {_LOAD_SECONDS} s"
            raise ServiceError("worker_lost", message) from None
        if isinstance(answer, Failed):
            raise answer.error()
        yield Worker(child)
