"""The application: its routes, its start and stop, and the one form of its errors."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from fuseline_planner.errors import ClientError
from fuseline_service.errors import ServiceError
from fuseline_service.http import schemas
from fuseline_service.http.bodies import explain
from fuseline_service.http.express import Express
from fuseline_service.http.infer_route import infer_route, json_handler
from fuseline_service.http.model_routes import model_routes
from fuseline_service.http.monitoring_routes import monitoring_routes
from fuseline_service.http.v2.infer_route import MODEL_PATHS, infer_handler
from fuseline_service.http.v2.routes import v2_routes
from fuseline_service.models.lifecycle import Lifecycle
from fuseline_service.models.registry import Registry


def create_app(registry: Registry) -> ASGIApp:
    lifecycle = Lifecycle(registry)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        await registry.restore()
        lifecycle.resume()
        yield
        await registry.close()

    app = FastAPI(
        title="Fuseline",
        version="1",  # of the API, which only ever grows
        lifespan=lifespan,
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        responses={"4XX": {"model": schemas.Error}, "5XX": {"model": schemas.Error}},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    infer_json, infer_v2 = json_handler(registry), infer_handler(registry)
    app.include_router(infer_route(infer_json))
    app.include_router(model_routes(registry, lifecycle))
    app.include_router(monitoring_routes(registry))
    app.include_router(v2_routes(registry, lifecycle, infer_v2))
    expected = (ServiceError, ClientError, ClientDisconnect, HTTPException, RequestValidationError)
    for kind in (*expected, Exception):  # the server logs the last, with its traceback
        app.add_exception_handler(kind, _answer)
    express = {f"{path}/infer": infer_v2 for path in MODEL_PATHS} | {"/infer": infer_json}
    return Express(app, express, _answer)


async def _answer(request: Request, raised: Exception) -> Response:
    error = ServiceError.of(raised)
    headers: dict[str, str] = {}
    if isinstance(raised, RequestValidationError):
        error = explain(raised.errors())
    elif isinstance(raised, ClientDisconnect):
        error = ServiceError("invalid_request", "the client left before its request ended")
    elif isinstance(raised, HTTPException):
        code = "method_not_allowed" if raised.status_code == 405 else "not_found"
        route = f"{request.method} {request.scope['path'][:200]}"
        error = ServiceError(code, f"there is no route {route}; /docs lists the routes")
        headers.update(raised.headers or {})
    if error.status == 429:
        headers["Retry-After"] = "1"
    # Escaped to ASCII, because a message may quote text that is not valid Unicode.
    body = json.dumps({"error": str(error), "code": error.code})
    return Response(body, error.status, headers, media_type="application/json")
