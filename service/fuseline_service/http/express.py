"""The fast path to the inference routes. It skips FastAPI's routing, dependencies and middleware.

Those cost more than a small model's whole run.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from fuseline_service.errors import ServiceError, free_frames
from fuseline_service.http.refusals import answer_error
from fuseline_service.overdue import overdue

Handler = Callable[[Request], Awaitable[Response]]


class Express:
    """`routes` are POST routes that `app` has too, so that it describes them and answers 405."""

    def __init__(self, app: ASGIApp, routes: Mapping[str, Handler]) -> None:
        self._app = app
        self._routes = [Route(path, handler) for path, handler in routes.items()]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":
            for route in self._routes:
                if found := route.path_regex.match(scope["path"]):
                    scope["route"], scope["path_params"] = route, found.groupdict()
                    return await self._serve(route.endpoint, scope, receive, send)
        return await self._app(scope, receive, send)

    async def _serve(self, handler: Handler, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            response = await handler(request)
        except Exception as error:
            await (await answer_error(request, error))(scope, receive, send)
            if ServiceError.of(error).status == 500:
                raise  # the server logs it, with its traceback
            free_frames(error)
        else:
            await response(scope, receive, send)


class WhileConnected:
    """Cancels its block if the client leaves. The request's body must have been read."""

    def __init__(self, request: Request) -> None:
        self._receive = request.receive
        self._watcher: asyncio.Task[None] | None = None
        self._left = False

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task
        self._task = task
        # Watching takes a task of its own, which most quick requests are spared.
        overdue.add(self._start_watching)

    def __exit__(self, *raised: object) -> None:
        overdue.discard(self._start_watching)
        if self._watcher:
            self._watcher.cancel()
        if self._left and self._task.uncancel() == 0:
            raise ServiceError("invalid_request", "the client left before its answer")

    def _start_watching(self) -> None:
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._left = True
        self._task.cancel()
