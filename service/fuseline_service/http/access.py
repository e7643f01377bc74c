"""Who may ask for what. It is decided from a request's head, before any of its body is read."""

import ipaddress
import re
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from fuseline_service.api.keys import Keys
from fuseline_service.errors import ServiceError
from fuseline_service.http.refusals import refusal

# Probes, and pages that hold nothing of any model.
_OPEN = re.compile(
    r"/(healthz|readyz|v2/health/(live|ready)|openapi\.json|favicon\.ico|(docs|viewer)(/.*)?)?"
)
# Any other request but a GET counts as a change, so a new route is guarded from its first day.
_POSTS_THAT_READ = re.compile(
    r"/v2/models/[^/]+(/versions/[^/]+)?/infer|/infer|/v2/repository/index"
    r"|/v1/(embeddings|completions|chat/completions)|(/v[12])?/rerank|/embed|/predict|/"
)


class Access:
    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (obstacle := self._obstacle(scope)):
            return await refusal(obstacle, scope)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _obstacle(self, scope: Scope) -> ServiceError | None:
        method, path, keys = scope["method"], scope["path"], self._keys
        gets = method in ("GET", "HEAD")
        changes = not (gets or (method == "POST" and _POSTS_THAT_READ.fullmatch(path)))
        if not keys.guard(changes=changes):
            return _from_another_site(Headers(scope=scope), keys.loopback) if changes else None
        if gets and _OPEN.fullmatch(path):
            return None
        return keys.refusal(Headers(scope=scope).get("authorization", ""), changes=changes)


def _from_another_site(headers: Headers, loopback: bool) -> ServiceError | None:
    """Any web page can make its visitor's browser post a form, but the browser says that it did."""
    origin, site, host = headers.get("origin"), headers.get("sec-fetch-site"), headers.get("host")
    if origin is None and site is None:
        return None
    ours = (
        site in ("same-origin", "none") if site else origin in (f"http://{host}", f"https://{host}")
    )
    # A site can point its own name at 127.0.0.1, and is then of the same origin to the browser.
    if ours and (not loopback or _names_this_machine(host or "")):
        return None
    return ServiceError(
        "cross_origin",
        "a web page of another origin can't change models; open the viewer at localhost,"
        " or start the service with --admin-key and send the key",
    )


def _names_this_machine(host: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name.rpartition(".")[2] == "localhost" or ipaddress.ip_address(name).is_loopback
    return False
