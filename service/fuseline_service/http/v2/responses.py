"""Writing an inference response: a JSON header, then the bytes of its binary tensors."""

import asyncio
from collections.abc import Sequence
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fuseline_service.api.infer import InferResult
from fuseline_service.api.v2.classification import classify
from fuseline_service.http.compression import deflate
from fuseline_service.http.v2.requests import HEADER_LENGTH_KEY, ModelInferRequest, OutputParameters
from fuseline_service.tensors.json_codec import encode_tensor
from fuseline_service.tensors.raw_codec import datatype_of, to_bytes

_UNSPECIFIED = OutputParameters()
_SMALL = 1 << 16  # under this, a copy or a compression costs less than a way around it


class _Pieces(Response):
    """A body that is sent from where its parts lie, and never joined if it is large."""

    def __init__(
        self, pieces: Sequence[bytes | memoryview], headers: list[tuple[bytes, bytes]]
    ) -> None:
        length = sum(map(len, pieces))
        self._pieces = [b"".join(pieces)] if length < _SMALL else pieces
        self.status_code, self.background = 200, None
        self.raw_headers = [*headers, (b"content-length", b"%d" % length)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        for count, piece in enumerate(self._pieces, 1):
            more = count < len(self._pieces)
            await send({"type": "http.response.body", "body": piece, "more_body": more})


async def respond(
    model: str, asked: ModelInferRequest, result: InferResult, coding: str | None
) -> Response:
    outputs: list[dict[str, Any]] = []
    pieces: list[bytes | memoryview] = []
    for name in asked.outputs or result.outputs.tensors:
        array, wishes = result.outputs.tensors[name], asked.outputs.get(name, _UNSPECIFIED)
        if wishes.classification:
            array = classify(result, name, wishes.classification)
        if asked.binary if wishes.binary_data is None else wishes.binary_data:
            pieces.append(raw := to_bytes(array))
            output = {"name": name, "datatype": datatype_of(array.dtype), "shape": array.shape}
            outputs.append(output | {"parameters": {"binary_data_size": len(raw)}})
        else:
            outputs.append({"name": name, **encode_tensor(array)})
    fields = {"model_name": model, "model_version": str(result.version), "outputs": outputs}
    if asked.id is not None:
        # orjson refuses a lone surrogate, which JSON can spell.
        fields["id"] = asked.id.encode(errors="replace").decode()
    header = orjson.dumps(fields)
    headers = [(b"content-type", b"application/octet-stream" if pieces else b"application/json")]
    if pieces:
        headers.append((HEADER_LENGTH_KEY, b"%d" % len(header)))
    pieces.insert(0, header)
    if coding:
        headers.append((b"content-encoding", coding.encode()))
        if sum(map(len, pieces)) < _SMALL:
            pieces = deflate(pieces, coding)
        else:
            pieces = await asyncio.to_thread(deflate, pieces, coding)
    return _Pieces(pieces, headers)
