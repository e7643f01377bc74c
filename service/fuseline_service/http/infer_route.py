"""POST /infer: tensors as JSON."""

import orjson
from fastapi import APIRouter, Request, Response

from fuseline_service.api import schemas
from fuseline_service.api.infer import InferRequest, InferResult, infer
from fuseline_service.http.bodies import read_json, share_of
from fuseline_service.http.express import Handler, WhileConnected
from fuseline_service.http.openapi import json_body
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.tensors.json_codec import decode_tensor, encode_tensor


def infer_route(handler: Handler) -> APIRouter:
    router = APIRouter(tags=["inference"])
    example = {"model": schemas.EXAMPLE, "inputs": {"x": [schemas.EXAMPLE_ROW]}}
    router.post(
        "/infer",
        name="infer",
        response_model=schemas.InferResponse,
        openapi_extra=json_body(schemas.InferBody.model_json_schema(), example, required=True),
    )(handler)
    return router


def json_handler(registry: ModelRegistry) -> Handler:
    async def infer_json(request: Request) -> Response:
        """Run one forward pass."""
        with registry.machine.metrics.request() as metrics:
            body = await read_json(request, schemas.InferBody)
            inference = InferRequest(
                body.model, body.version, body.inputs, decode_tensor, body.outputs, body.timeout_ms
            )
            with WhileConnected(request):
                result = await infer(registry, inference, metrics, share_of(request))
            return Response(_encode(body.model, result), media_type="application/json")

    return infer_json


def _encode(model: str, result: InferResult) -> bytes:
    """An `InferResponse`, without the cost of one Python object for each number."""
    found, outputs = result.outputs, {}
    for port in result.signature.outputs:
        if port.name in found.tensors:
            outputs[port.name] = encode_tensor(found.tensors[port.name])
        elif port.name in found.collections:
            data = orjson.Fragment(found.collections[port.name])
            outputs[port.name] = {"datatype": port.datatype, "shape": None, "data": data}
    timing = {
        "queue_ms": round(result.queue_seconds * 1000, 3),
        "compute_ms": round(found.compute_seconds * 1000, 3),
    }
    return orjson.dumps(
        {"model": model, "version": result.version, "outputs": outputs, "timing": timing}
    )
