"""Runs one job in a child process, under limits on time and memory.

Builds, the device probe, bench and doctor all run this way. The child calls `Parent.do_job`.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeAlias

from fuseline_service.processes.child import Child, ChildLost, spawn
from fuseline_service.processes.frames import Failed, Message, Stage

_POLL_SECONDS = 0.1

OnStage: TypeAlias = Callable[[str], None]


class JobFault(Exception):
    """The child gave no answer. The text completes a sentence that begins with the job's name."""


class JobCrashed(JobFault):
    def __init__(self, ending: str) -> None:
        super().__init__(f"crashed ({ending})")
        self.ending = ending


class JobTimedOut(JobFault):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"did not end in {seconds:g} s")


class JobTooLarge(JobFault):
    def __init__(self, max_bytes: int) -> None:
        super().__init__(f"needed more than {max_bytes / 2**20:,.0f} MiB of memory")


class RunningJob:
    def __init__(self, child: Child, max_bytes: int | None, on_stage: OnStage) -> None:
        self._child, self._max_bytes, self._on_stage = child, max_bytes, on_stage

    def send(self, message: Message) -> None:
        self._child.send(message)

    async def receive(self, expected: Any, seconds: float | None = None) -> Any:
        """The next message, which is of the type or the union `expected`.

        Raises the child's own error as a `ServiceError`, and a `JobFault` if it gives no answer.
        """
        try:
            async with asyncio.timeout(seconds):
                while isinstance(message := await self._next(expected | Stage | Failed), Stage):
                    self._on_stage(message.name)
        except ChildLost:
            raise JobCrashed(await self._child.ending()) from None
        except TimeoutError:
            assert seconds is not None
            raise JobTimedOut(seconds) from None
        if isinstance(message, Failed):
            raise message.error()
        return message

    async def _next(self, expected: Any) -> Any:
        if self._max_bytes is None:
            return (await self._child.receive(expected)).message
        # Resident memory, because a cap on address space breaks CUDA.
        while await asyncio.to_thread(self._child.resident_bytes) <= self._max_bytes:
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    return (await self._child.receive(expected)).message
        raise JobTooLarge(self._max_bytes)


@asynccontextmanager
async def start_job(
    module: str,
    job: Message,
    *,
    environment: Mapping[str, str] = {},
    max_bytes: int | None = None,
    on_stage: OnStage = lambda stage: None,
) -> AsyncIterator[RunningJob]:
    """Give the job to a new process that runs `module`. It is killed when the block ends."""
    async with spawn(module, environment) as child:
        child.send(job)
        yield RunningJob(child, max_bytes, on_stage)
