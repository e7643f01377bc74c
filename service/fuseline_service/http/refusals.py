"""The one form in which an error reaches a client."""

import json
from collections.abc import Mapping

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from fuseline_planner.contract.errors import ClientError
from fuseline_service.errors import ServiceError
from fuseline_service.http.bodies import explain

EXPECTED = (ServiceError, ClientError, ClientDisconnect, HTTPException, RequestValidationError)

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def openai_error(error: ServiceError) -> dict[str, object]:
    """The form that OpenAI's client shows."""
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _OPENAI_TYPES.get(error.status, kind)
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}


def refusal(
    error: ServiceError, scope: Scope, headers: Mapping[str, str] | None = None
) -> Response:
    content: dict[str, object] = {"error": str(error), "code": error.code}
    if scope["path"].startswith("/v1/"):
        content = openai_error(error)
    # Escaped to ASCII, because a message may quote text that is not valid Unicode.
    body = json.dumps(content)
    return Response(body, error.status, headers or _HEADERS.get(error.status), "application/json")


async def answer_os_error(request: Request, raised: Exception) -> Response:
    """A lack of disk or of descriptors is no bug, and needs no traceback."""
    if (error := ServiceError.of(raised)).status == 500:
        raise raised
    return refusal(error, request.scope)


async def answer_error(request: Request, raised: Exception) -> Response:
    headers = None
    if isinstance(raised, RequestValidationError):
        error = explain(raised.errors())
    elif isinstance(raised, ClientDisconnect):
        error = ServiceError("invalid_request", "the client left before its request ended")
    elif isinstance(raised, HTTPException):
        code = "method_not_allowed" if raised.status_code == 405 else "not_found"
        route = f"{request.method} {request.scope['path'][:200]}"
        error = ServiceError(code, f"there is no route {route}; /docs lists the routes")
        headers = raised.headers
    else:
        error = ServiceError.of(raised)
    return refusal(error, request.scope, headers)
