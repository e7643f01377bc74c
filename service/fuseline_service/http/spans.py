"""A span for each request. This middleware is installed only when tracing is on."""

from opentelemetry.trace import StatusCode
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fuseline_service import tracing
from fuseline_service.http.request_log import POLLED

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


class Spans:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in POLLED:
            return await self._app(scope, receive, send)
        method, path = scope["method"] if scope["method"] in _METHODS else "HTTP", scope["path"]
        attributes = {"http.request.method": scope["method"], "url.path": path[:200]}

        async def send_noted(message: Message) -> None:
            if message["type"] == "http.response.start":
                span.set_attribute("http.response.status_code", message["status"])
                if message["status"] >= 500:
                    span.set_status(StatusCode.ERROR)
            await send(message)

        with tracing.server_span(method, Headers(scope=scope), attributes) as span:
            try:
                await self._app(scope, receive, send_noted)
            finally:
                # The name has the route's pattern, since a path could be anything.
                if route := getattr(scope.get("route"), "path", None):
                    span.update_name(f"{method} {route}")
                    span.set_attribute("http.route", route)
