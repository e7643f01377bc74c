"""Health, statistics and metrics."""

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from fuseline_service.api import schemas
from fuseline_service.api.views import summarise
from fuseline_service.http.openapi import NEEDS_NO_KEY
from fuseline_service.models.gauges import Gauges
from fuseline_service.models.registry import ModelRegistry


def monitoring_routes(registry: ModelRegistry) -> APIRouter:
    router = APIRouter(tags=["monitoring"])
    counts = registry.machine.metrics
    counts.registry.register(Gauges(registry))

    @router.get("/healthz", openapi_extra=NEEDS_NO_KEY)
    async def alive() -> schemas.Health:
        """Whether the process answers."""
        return schemas.Health(status="alive")

    @router.get("/readyz", openapi_extra=NEEDS_NO_KEY)
    async def ready() -> schemas.Health:
        """Whether the stored models have been loaded."""
        registry.check_restored()
        return schemas.Health(status="ready")

    @router.get("/stats")
    async def stats() -> schemas.Stats:
        """Plan counts, fallbacks and cache hits, over all models."""
        return summarise(registry)

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> PlainTextResponse:
        """Prometheus metrics."""
        return PlainTextResponse(counts.scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
