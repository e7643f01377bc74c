"""The one form in which an error reaches a client."""

import json
from collections.abc import Mapping

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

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


def refusal(error: ServiceError, headers: Mapping[str, str] | None = None) -> Response:
    # Escaped to ASCII, because a message may quote text that is not valid Unicode.
    body = json.dumps({"error": str(error), "code": error.code})
    return Response(body, error.status, headers or _HEADERS.get(error.status), "application/json")


async def answer_os_error(request: Request, raised: Exception) -> Response:
    """A lack of disk or of descriptors is no bug, and needs no traceback."""
    if (error := ServiceError.of(raised)).status == 500:
        raise raised
    return refusal(error)


async def answer_error(request: Request, raised: Exception) -> Response:
    if isinstance(raised, RequestValidationError):
        return refusal(explain(raised.errors()))
    if isinstance(raised, ClientDisconnect):
        return refusal(ServiceError("invalid_request", "the client left before its request ended"))
    if isinstance(raised, HTTPException):
        code = "method_not_allowed" if raised.status_code == 405 else "not_found"
        route = f"{request.method} {request.scope['path'][:200]}"
        error = ServiceError(code, f"there is no route {route}; /docs lists the routes")
        return refusal(error, raised.headers)
    return refusal(ServiceError.of(raised))
