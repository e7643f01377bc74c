"""Wraps each gRPC call: checks its key, sets its status, traces it and logs it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Literal, TypeAlias

from grpc import StatusCode
from grpc.aio import ServicerContext
from opentelemetry import trace

from fuseline_service import tracing
from fuseline_service.api.budget import SMALL_BYTES, Share
from fuseline_service.api.keys import Keys
from fuseline_service.errors import ServiceError, free_frames
from fuseline_service.logs import begin_request

log = logging.getLogger(__name__)

Context: TypeAlias = ServicerContext[bytes, bytes]
Handler: TypeAlias = Callable[[Context], Awaitable[bytes | None]]
Access: TypeAlias = Literal["probe", "read", "change"]

_STATUS = {
    401: StatusCode.UNAUTHENTICATED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    413: StatusCode.RESOURCE_EXHAUSTED,
    429: StatusCode.RESOURCE_EXHAUSTED,
    500: StatusCode.INTERNAL,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}
_FAULTS_OF_THE_SERVER = (StatusCode.INTERNAL, StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED)
_MAX_DETAILS_BYTES = 2000  # escaping may triple them, and clients take 8 KiB of metadata


def header(context: Context, name: str) -> str:
    return next((str(text) for key, text in context.invocation_metadata() or () if key == name), "")


def explain(raised: Exception) -> ServiceError:
    """What the client is told. A bug is logged."""
    if (error := ServiceError.of(raised)).status == 500:
        log.error("a request failed", exc_info=raised)
    free_frames(raised)
    return error


def details_of(error: ServiceError) -> str:
    return str(error).encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")


def guarded(handler: Handler, keys: Keys, access: Access) -> Handler:
    """The key is checked before any message is read."""
    changes = access == "change"
    needs_key = access != "probe" and keys.guard(changes=changes)

    async def call(context: Context) -> bytes | None:
        try:
            if needs_key and (
                refusal := keys.refusal(header(context, "authorization"), changes=changes)
            ):
                raise refusal
            return await handler(context)
        except Exception as raised:
            if context.done():  # the client has left, or gRPC has refused its message
                return None
            error = explain(raised)
        status = _STATUS.get(error.status, StatusCode.INVALID_ARGUMENT)
        unsupported = error.code == "unsupported_feature"
        context.set_code(StatusCode.UNIMPLEMENTED if unsupported else status)
        context.set_details(details_of(error))
        context.set_trailing_metadata((("fuseline-code", error.code),))
        return None

    return call


def traced(handler: Handler, service: str, method: str) -> Handler:
    attributes = {"rpc.system": "grpc", "rpc.service": service, "rpc.method": method}

    async def call(context: Context) -> bytes | None:
        headers = {key: str(value) for key, value in context.invocation_metadata() or ()}
        status = StatusCode.CANCELLED
        with tracing.server_span(f"{service}/{method}", headers, attributes) as span:
            try:
                response = await handler(context)
                status = _status_of(context)
                return response
            finally:
                span.set_attribute("rpc.grpc.status_code", status.value[0])
                if status in _FAULTS_OF_THE_SERVER:
                    span.set_status(trace.StatusCode.ERROR)

    return call


def logged(handler: Handler, method: str) -> Handler:
    async def call(context: Context) -> bytes | None:
        ids = begin_request(header(context, "x-request-id"))
        start, status = time.perf_counter(), StatusCode.CANCELLED
        try:
            response = await handler(context)
            status = _status_of(context)
            context.set_trailing_metadata((*context.trailing_metadata(), ("x-request-id", ids[0])))
            return response
        finally:
            milliseconds = round((time.perf_counter() - start) * 1000, 3)
            fields = {"method": method, "grpc_status": status.name, "ms": milliseconds}
            log.info("request", extra={"fields": fields})
            ids.clear()

    return call


def hold_until_sent(share: Share, size: int, task: asyncio.Task[object], seconds: float) -> None:
    """`task` sends a response of `size` bytes. A client has `seconds` to read each MiB of it."""
    if size <= SMALL_BYTES:
        share.release()
        return
    share.count_encoded(size)
    timer = task.get_loop().call_later(seconds * max(size / 2**20, 1), task.cancel)

    def release(ended: object) -> None:
        timer.cancel()
        share.release()

    task.add_done_callback(release)


def _status_of(context: Context) -> StatusCode:
    code = context.code()
    return code if isinstance(code, StatusCode) else StatusCode.OK
