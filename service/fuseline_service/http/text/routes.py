"""The table of text routes, and the handling that they share."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import orjson
from fastapi import APIRouter, Request, Response

from fuseline_service.api.text.choosing import tasks_by_model
from fuseline_service.api.text.running import Caller
from fuseline_service.http.bodies import read_object, share_of, validated
from fuseline_service.http.express import Handler, WhileConnected
from fuseline_service.http.openapi import Name, json_body
from fuseline_service.http.text import answers, schemas
from fuseline_service.models.registry import ModelRegistry


class _Route(NamedTuple):
    summary: str
    body: type[schemas.TextBody]
    answer: Callable[[Any, Caller], Awaitable[Any]]
    response: Any
    example: dict[str, Any]


_QUERY = {"query": "Where do foxes live?"}
_PASSAGES = ["Foxes dig dens.", "Bread needs flour."]
_COHERE = _Route(
    "Rerank documents, as Cohere and Jina do",
    schemas.CohereRerank,
    answers.cohere_rerank,
    schemas.Ranking,
    _QUERY | {"documents": _PASSAGES},
)
_ROUTES = {
    "/v1/embeddings": _Route(
        "Embed texts, as OpenAI does",
        schemas.OpenAIEmbeddings,
        answers.openai_embeddings,
        schemas.EmbeddingList,
        {"input": _PASSAGES},
    ),
    "/v1/rerank": _COHERE,
    "/v2/rerank": _COHERE,
    "/embed": _Route(
        "Embed texts, as text-embeddings-inference does",
        schemas.Embed,
        answers.embed,
        list[list[float]],
        {"inputs": _PASSAGES},
    ),
    "/rerank": _Route(
        "Rerank texts, as text-embeddings-inference does",
        schemas.Rerank,
        answers.rerank,
        list[schemas.Rank],
        _QUERY | {"texts": _PASSAGES},
    ),
    "/predict": _Route(
        "Classify texts or pairs, as text-embeddings-inference does",
        schemas.Predict,
        answers.predict,
        list[schemas.Prediction] | list[list[schemas.Prediction]],
        {"inputs": "What a fine day."},
    ),
}
OPENAI_ERRORS: dict[int | str, dict[str, Any]] = {
    status: {"model": schemas.OpenAIError} for status in ("4XX", "5XX")
}


def text_handlers(registry: ModelRegistry) -> dict[str, Handler]:
    """The handlers by path. Clients that are given a bare address post to "/"."""

    def handler(route: _Route | None) -> Handler:
        async def answer_texts(request: Request) -> Response:
            with registry.machine.metrics.request() as metrics:
                given = await read_object(request, (route or _ROUTES["/embed"]).body)
                if named := request.query_params.get("model"):
                    given = {"model": named} | given
                own = route or _meant(given, registry)
                body = validated(given, own.body)
                caller = Caller(registry, metrics, share_of(request))
                with WhileConnected(request):
                    answer = await own.answer(body, caller)
                content = orjson.dumps(answer, option=orjson.OPT_SERIALIZE_NUMPY)
                return Response(content, media_type="application/json")

        return answer_texts

    return {path: handler(route) for path, route in _ROUTES.items()} | {"/": handler(None)}


def _meant(given: dict[str, Any], registry: ModelRegistry) -> _Route:
    if "query" in given:
        return _ROUTES["/rerank"]
    by_model = tasks_by_model(registry)
    tasks = by_model.get(str(given.get("model"))) or sum(by_model.values(), ())
    classifies = "parameters" in given or ("classify" in tasks and "embed" not in tasks)
    return _ROUTES["/predict" if classifies else "/embed"]


def text_routes(registry: ModelRegistry, handlers: dict[str, Handler]) -> APIRouter:
    router = APIRouter(tags=["text"])
    for path, route in _ROUTES.items():
        router.post(
            path,
            name=path.strip("/").replace("/", "_"),
            summary=route.summary,
            response_model=route.response,
            responses=OPENAI_ERRORS if path.startswith("/v1/") else None,
            openapi_extra=json_body(route.body.model_json_schema(), route.example, required=True),
        )(handlers[path])

    @router.get("/v1/models", responses=OPENAI_ERRORS)
    async def list_text_models() -> schemas.OpenAIModelList:
        """The models that take texts."""
        by_model = tasks_by_model(registry).items()
        return schemas.OpenAIModelList(
            data=[schemas.OpenAIModel(id=n, tasks=t) for n, t in by_model]
        )

    @router.get("/v1/models/{name}", responses=OPENAI_ERRORS)
    async def get_text_model(name: Name) -> schemas.OpenAIModel:
        """A model's tasks."""
        tasks = tasks_by_model(registry).get(registry.model(name).name, ())
        return schemas.OpenAIModel(id=name, tasks=tasks)

    return router
