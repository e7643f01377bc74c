"""Holds each request's share of the budget until its answer has left, or the service stops."""

import asyncio
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fuseline_service.api.budget import SMALL_BYTES, ByteBudget, Share
from fuseline_service.errors import ServiceError
from fuseline_service.http.refusals import refusal


class InFlight:
    def __init__(self, app: ASGIApp, budget: ByteBudget) -> None:
        self._app = app
        self._budget = budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope["state"]["share"] = share = Share(self._budget)  # for `share_of`
        started = False

        def send_counted(message: Message) -> Awaitable[None]:
            nonlocal started
            started = True
            if len(message.get("body", b"")) > SMALL_BYTES:
                return _send_large(message, send, share)
            return send(message)

        try:
            await self._app(scope, receive, send_counted)
        except asyncio.CancelledError:  # the server does that to whatever outlasts the drain
            if not started:
                stopping = ServiceError("not_ready", "the service is stopping; try again")
                await refusal(stopping, scope)(scope, receive, send)
        finally:
            share.release()


async def _send_large(message: Message, send: Send, share: Share) -> None:
    share.count_encoded(len(message["body"]))
    await send({**message, "more_body": True})
    if not message.get("more_body"):
        # The server takes a further message only once the client has read the last.
        await send({"type": "http.response.body"})
