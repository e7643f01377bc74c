"""Renders chat templates in one child process, which is replaced if a template stalls it."""

import asyncio
from contextlib import suppress

from fuseline_service.errors import ServiceError
from fuseline_service.processes.child import Child, ChildLost, spawn
from fuseline_service.processes.frames import Failed, Message

MOST_CHARACTERS = 1 << 22  # of a request's messages together

_SECONDS = 2


class Render(Message, frozen=True):
    template: str
    special_tokens: dict[str, str]
    messages: list[dict[str, str]]


class Rendered(Message, frozen=True):
    text: str


class TemplateRenderer:
    """The child starts with the first chat."""

    def __init__(self) -> None:
        self._jobs = asyncio.Queue[tuple[Render, asyncio.Future[str | ServiceError]]]()
        self._task: asyncio.Task[None] | None = None

    async def render(self, job: Render) -> str:
        self._task = self._task or asyncio.create_task(self._serve())
        result = asyncio.Future[str | ServiceError]()
        self._jobs.put_nowait((job, result))
        if isinstance(answer := await result, ServiceError):
            raise answer
        return answer

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _serve(self) -> None:
        while True:
            with suppress(ChildLost, TimeoutError, OSError):
                async with spawn("fuseline_service.text.template_process") as child:
                    await child.receive(Rendered)
                    while True:
                        await self._render_next(child)
            await asyncio.sleep(0.1)  # a child that can't start must not take a whole core

    async def _render_next(self, child: Child) -> None:
        job, result = await self._jobs.get()
        if child.lost.done():  # while it was idle, so this job is not to blame
            self._jobs.put_nowait((job, result))
            raise ChildLost
        if result.done():
            return
        answer: str | ServiceError = ServiceError(
            "invalid_input",
            f"the model's chat template did not render these messages in {_SECONDS} s",
        )
        try:
            child.send(job)
            async with asyncio.timeout(_SECONDS):
                message = (await child.receive(Rendered | Failed)).message
            answer = message.error() if isinstance(message, Failed) else message.text
        finally:
            if not result.done():
                result.set_result(answer)
