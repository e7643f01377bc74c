"""Writing an inference response: a JSON header, then the bytes of its binary tensors."""

import asyncio
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fuseline_service.api.infer import InferResult
from fuseline_service.errors import ServiceError
from fuseline_service.http.compression import deflate
from fuseline_service.http.v2.requests import HEADER_LENGTH_KEY, ModelInferRequest, OutputParameters
from fuseline_service.tensors.json_codec import encode_tensor
from fuseline_service.tensors.raw_codec import Array, datatype_of, to_bytes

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
            array = _classify(name, array, wishes.classification, _has_rows(result, name))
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


def _has_rows(result: InferResult, name: str) -> bool:
    """A model that can't be batched, such as a quantised one, may still take several rows."""
    shape = next(port.shape for port in result.signature.outputs if port.name == name) or ()
    fixed = len(shape) < 2 or (isinstance(shape[0], int) and shape[0] >= 0)
    return result.batched or not fixed


def _classify(name: str, scores: Array, count: int, has_rows: bool) -> Array:
    """The `count` highest scores of each row, or of the whole tensor, as "score:index"."""
    if scores.dtype.kind in "Ob":
        message = f"output {name!r} is {datatype_of(scores.dtype)}; classification needs numbers"
        raise ServiceError("invalid_input", message)
    leading = scores.shape[: int(has_rows)]
    rows = scores.reshape(math.prod(leading), math.prod(scores.shape[len(leading) :]))
    whole = rows.dtype.kind in "iu"
    rows = rows if whole else rows.astype(np.float64)
    # Inverting the bits reverses the order of integers, with none of negation's overflow.
    best = np.argsort(~rows if whole else -rows, axis=1, kind="stable")[:, :count]
    pairs = zip(np.take_along_axis(rows, best, 1).flat, best.flat, strict=True)
    texts = [f"{score}:{index}" if whole else f"{score:f}:{index}" for score, index in pairs]
    return np.array(texts, object).reshape(*leading, best.shape[1])
