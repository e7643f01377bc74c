"""The application: its routes, and what stands before them."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from fastapi import FastAPI
from starlette.types import ASGIApp

from fuseline_service import tracing
from fuseline_service.api import schemas
from fuseline_service.api.budget import ByteBudget
from fuseline_service.api.keys import Keys
from fuseline_service.api.v2.loading import Loader
from fuseline_service.http.access import Access
from fuseline_service.http.express import Express
from fuseline_service.http.generation.routes import generation_handlers, generation_routes
from fuseline_service.http.in_flight import InFlight
from fuseline_service.http.infer_route import infer_route, json_handler
from fuseline_service.http.model_routes import model_routes
from fuseline_service.http.monitoring_routes import monitoring_routes
from fuseline_service.http.openapi import complete_openapi
from fuseline_service.http.page_routes import page_routes
from fuseline_service.http.refusals import EXPECTED, answer_error, answer_os_error
from fuseline_service.http.request_log import RequestLog
from fuseline_service.http.spans import Spans
from fuseline_service.http.text.routes import text_handlers, text_routes
from fuseline_service.http.v2.infer_route import MODEL_PATHS, infer_handler
from fuseline_service.http.v2.routes import v2_routes
from fuseline_service.models.lifecycle import Lifecycle
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.settings import Settings


def create_app(
    registry: ModelRegistry,
    lifecycle: Lifecycle,
    loader: Loader,
    keys: Keys,
    budget: ByteBudget,
    running: AbstractAsyncContextManager[None],
) -> ASGIApp:
    """`running` is entered before the first request, and left after the last."""
    settings = registry.machine.settings

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Settings]]:
        async with running:
            yield {"settings": settings}  # for `settings_of`

    app = FastAPI(
        title="Fuseline",
        version="1",  # of the API, which only ever grows
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"model": schemas.Error}, "5XX": {"model": schemas.Error}},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    infer_json, infer_v2 = json_handler(registry), infer_handler(registry)
    app.include_router(infer_route(infer_json))
    text = text_handlers(registry)
    app.include_router(text_routes(registry, text))
    generation = generation_handlers(registry)
    app.include_router(generation_routes(generation))
    app.include_router(model_routes(registry, lifecycle))
    app.include_router(monitoring_routes(registry))
    app.include_router(v2_routes(registry, lifecycle, loader, infer_v2))
    app.include_router(page_routes())
    complete_openapi(app)
    for kind in (*EXPECTED, Exception):  # the server logs the last, with its traceback
        app.add_exception_handler(kind, answer_error)
    app.add_exception_handler(OSError, answer_os_error)
    express = {f"{path}/infer": infer_v2 for path in MODEL_PATHS} | {"/infer": infer_json}
    express |= text | generation
    guarded: ASGIApp = Access(InFlight(Express(app, express), budget), keys)
    if tracing.tracer:
        guarded = Spans(guarded)
    return RequestLog(guarded) if settings.log_format == "json" else guarded
