"""The two completion routes. A stream waits for its first token, so an early error has a status."""

import asyncio
import json
from contextlib import AsyncExitStack
from typing import Any, NamedTuple

import orjson
from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from fuseline_service.api.generation.completing import Completion, Piece, start_completion
from fuseline_service.api.text.running import Caller
from fuseline_service.errors import ServiceError
from fuseline_service.http.bodies import read_object, share_of, validated
from fuseline_service.http.express import Handler, WhileConnected
from fuseline_service.http.generation import schemas
from fuseline_service.http.generation.answers import ChatForm, Form, TextForm
from fuseline_service.http.generation.requests import completion_request, without_unsupported
from fuseline_service.http.openapi import json_body
from fuseline_service.http.refusals import openai_error
from fuseline_service.http.text.routes import OPENAI_ERRORS
from fuseline_service.models.registry import ModelRegistry

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class _Route(NamedTuple):
    summary: str
    body: type[schemas.TextCompletion | schemas.ChatCompletion]
    form: type[Form]
    response: Any
    example: dict[str, Any]


_ROUTES = {
    "/v1/completions": _Route(
        "Continue a text, as OpenAI does",
        schemas.TextCompletion,
        TextForm,
        schemas.TextAnswer,
        {"prompt": "Foxes live in", "max_tokens": 16},
    ),
    "/v1/chat/completions": _Route(
        "Answer a chat, as OpenAI does",
        schemas.ChatCompletion,
        ChatForm,
        schemas.ChatAnswer,
        {"messages": [{"role": "user", "content": "Where do foxes live?"}], "max_tokens": 16},
    ),
}


class _EventStream(Response):
    """It takes over the contexts in `stack`, and leaves them when the last event is sent."""

    def __init__(
        self, stack: AsyncExitStack, completion: Completion, form: Form, first: Piece, usage: bool
    ) -> None:
        self._stack, self._completion, self._form = stack, completion, form
        self._first, self._usage = first, usage

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def event(data: bytes, more: bool = True) -> None:
            await send(
                {"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": more}
            )

        async def fail(error: ServiceError) -> None:
            await event(json.dumps(openai_error(error)).encode(), more=False)

        try:
            async with self._stack:
                await send(
                    {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                )
                piece: Piece | None = self._first
                while piece:
                    if chunk := self._form.chunk(piece):
                        await event(orjson.dumps(chunk))
                    piece = await anext(self._completion, None)
        except asyncio.CancelledError:  # the server does that to whatever outlasts the drain
            await fail(ServiceError("not_ready", "the service is stopping; try again"))
        except Exception as error:
            await fail(told := ServiceError.of(error))
            if told.status == 500:
                raise  # the server logs it, with its traceback
        else:
            if self._usage:
                await event(orjson.dumps(self._form.usage_chunk()))
            await event(b"[DONE]", more=False)


def generation_handlers(registry: ModelRegistry) -> dict[str, Handler]:
    """The handlers by path."""

    def handler(route: _Route) -> Handler:
        async def complete(request: Request) -> Response:
            async with AsyncExitStack() as stack:
                metrics = stack.enter_context(registry.machine.metrics.request())
                given = without_unsupported(await read_object(request, route.body))
                body: Any = validated(given, route.body)
                asked = completion_request(body)
                caller = Caller(registry, metrics, share_of(request))
                stack.enter_context(WhileConnected(request))
                completion = await stack.enter_async_context(start_completion(asked, caller))
                form = route.form(completion, has_logprobs=asked.sampling.logprobs is not None)
                if body.stream:
                    first, options = await anext(completion), body.stream_options
                    usage = bool(options and options.include_usage)
                    return _EventStream(stack.pop_all(), completion, form, first, usage)
                answer = form.answer([piece async for piece in completion])
            return Response(orjson.dumps(answer), media_type="application/json")

        return complete

    return {path: handler(route) for path, route in _ROUTES.items()}


def generation_routes(handlers: dict[str, Handler]) -> APIRouter:
    router = APIRouter(tags=["text"])
    streamed = {
        "description": "The completion; with `stream`, its chunks as server-sent events.",
        "content": {"text/event-stream": {}},
    }
    for path, route in _ROUTES.items():
        router.post(
            path,
            name=path.strip("/").replace("/", "_"),
            summary=route.summary,
            response_model=route.response,
            responses={200: streamed, **OPENAI_ERRORS},
            openapi_extra=json_body(route.body.model_json_schema(), route.example, required=True),
        )(handlers[path])
    return router
