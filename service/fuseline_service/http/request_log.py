"""A line in the log for each request, and an id that ties other lines and the client to it."""

import logging
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fuseline_service.logs import begin_request

log = logging.getLogger(__name__)

POLLED = ("/healthz", "/readyz", "/metrics", "/v2/health/live", "/v2/health/ready")


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        ids = begin_request(Headers(scope=scope).get("x-request-id", ""))
        start, status = time.perf_counter(), None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", ids[0].encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            log.exception("a request failed")  # here, while the id is known; it has had its 500
        finally:
            # Neither the query nor a header is logged, since a client may put a key in either.
            if status != 200 or scope["path"] not in POLLED:
                fields = {"method": scope["method"], "path": scope["path"][:200], "status": status}
                fields["ms"] = round((time.perf_counter() - start) * 1000, 3)
                log.info("request", extra={"fields": fields})
            ids.clear()
