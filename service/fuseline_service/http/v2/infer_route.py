"""POST /v2/models/{name}/infer: tensors as JSON or as raw bytes."""

from fastapi import Request, Response

from fuseline_service.api.infer import InferRequest, infer
from fuseline_service.api.v2.requests import parse_version
from fuseline_service.http.bodies import header, read_unchecked, share_of
from fuseline_service.http.compression import choose_coding
from fuseline_service.http.express import Handler, WhileConnected
from fuseline_service.http.v2.requests import HEADER_LENGTH_KEY, decode_input, parse_request
from fuseline_service.http.v2.responses import respond
from fuseline_service.models.registry import ModelRegistry

MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")


def version_in(request: Request) -> int | None:
    return parse_version(request.path_params.get("version"))


def _number(text: str | None) -> int | None:
    """`parse_request` says what is wrong with any other text."""
    return int(text) if text and text.isdecimal() and len(text) < 20 else None


def infer_handler(registry: ModelRegistry) -> Handler:
    async def infer_v2(request: Request) -> Response:
        """Run one forward pass."""
        with registry.machine.metrics.request() as metrics:
            name = request.path_params["name"]
            length, limits = header(request, HEADER_LENGTH_KEY), registry.machine.settings
            body = parse_request(await read_unchecked(request, _number(length)), length, limits)
            inference = InferRequest(
                name,
                version_in(request),
                body.inputs,
                decode_input,
                list(body.outputs),
                body.timeout_ms,
                tensors_only=True,
            )
            with WhileConnected(request):
                result = await infer(registry, inference, metrics, share_of(request))
            accepted = header(request, b"accept-encoding")
            return await respond(name, body, result, choose_coding(accepted) if accepted else None)

    return infer_v2
