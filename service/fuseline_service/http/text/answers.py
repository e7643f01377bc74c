"""For each protocol: from a body to a request for texts, and from their rows to an answer."""

import base64
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuseline_planner.contract.text import Task
from fuseline_service.api.text.running import Caller, TextRequest, TextResult, run_texts
from fuseline_service.api.text.scores import best_first, normalized, scores
from fuseline_service.http.text import schemas, texts
from fuseline_service.tensors.raw_codec import Array
from fuseline_service.text.tokenizer import Reading, Side, Text


async def openai_embeddings(body: schemas.OpenAIEmbeddings, caller: Caller) -> Any:
    result = await _run("embed", body, texts.openai_input(body.input), caller)
    is_unit = result.plan.normalize or body.dimensions is not None
    vectors: Any = _vectors(result, normalize=is_unit)
    if body.encoding_format == "base64":
        vectors = [base64.b64encode(vector).decode() for vector in vectors]
    data = [{"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(vectors)]
    return {"object": "list", "data": data, "model": result.model, "usage": _usage(result)}


async def embed(body: schemas.Embed, caller: Caller) -> Any:
    result = await _run("embed", body, texts.texts_or_ids(body.inputs, "inputs"), caller)
    return _vectors(result, normalize=body.normalize is not False)


async def cohere_rerank(body: schemas.CohereRerank, caller: Caller) -> Any:
    documents = texts.documents(body.documents)
    result, ranks = await _ranked(body, documents, caller)
    results = [
        {"index": place, "relevance_score": score}
        | ({"document": {"text": documents[place]}} if body.return_documents else {})
        for place, score in ranks
    ]
    answer = {"id": uuid.uuid4().hex, "model": result.model}
    return answer | {"results": results, "usage": _usage(result)}


async def rerank(body: schemas.Rerank, caller: Caller) -> Any:
    documents = texts.texts(body.texts, "texts")
    _, ranks = await _ranked(body, documents, caller)
    return [
        {"index": place, "score": score} | ({"text": documents[place]} if body.return_text else {})
        for place, score in ranks
    ]


async def predict(body: schemas.Predict, caller: Caller) -> Any:
    always_lists = body.parameters is not None
    parameters = body.parameters or schemas.PredictParameters()
    given, is_batch = texts.texts_or_pairs(body.inputs, lists_are_batches=always_lists)
    result = await _run("classify", body, given, caller)
    scoring = "none" if body.raw_scores else parameters.function_to_apply or result.format.scoring
    predictions = [
        [
            {"label": result.plan.labels[n], "score": row[n]}
            for n in best_first(row, parameters.top_k)
        ]
        for row in scores(result.rows, scoring)
    ]
    return predictions if is_batch or always_lists else predictions[0]


async def _ranked(
    body: schemas.CohereRerank | schemas.Rerank, documents: Sequence[str], caller: Caller
) -> tuple[TextResult, list[tuple[int, float]]]:
    query = texts.text(body.query, "query")
    result = await _run("rerank", body, [(query, document) for document in documents], caller)
    found = scores(result.rows, "none" if body.raw_scores else "sigmoid")[:, 0]
    return result, [(place, found[place]) for place in best_first(result.rows[:, 0], body.top_n)]


async def _run(
    task: Task, body: schemas.TextBody, given: Sequence[Text], caller: Caller
) -> TextResult:
    side: Side = "left" if body.truncation_direction in ("left", "Left") else "right"
    most_of_second = getattr(body, "max_tokens_per_doc", None)
    request = TextRequest(
        task,
        body.model,
        body.version,
        body.timeout_ms,
        given,
        Reading(body.truncate is not False, side, most_of_second=most_of_second),
        prompt_name=getattr(body, "prompt_name", None),
        dimensions=getattr(body, "dimensions", None),
    )
    return await run_texts(request, caller)


def _vectors(result: TextResult, *, normalize: bool) -> Array:
    return np.ascontiguousarray(normalized(result.rows) if normalize else result.rows, "<f4")


def _usage(result: TextResult) -> dict[str, int]:
    return {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
