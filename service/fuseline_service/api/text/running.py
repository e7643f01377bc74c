"""Runs texts through a model, and gives one row of numbers for each."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from fuseline_planner.contract.text import Task, TextFormat, TextPlan
from fuseline_service.api.attempt import Attempt
from fuseline_service.api.budget import Share
from fuseline_service.api.text.choosing import check_task, only_model
from fuseline_service.errors import ServiceError, suggest
from fuseline_service.metrics import RequestMetrics
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.serving.dispatcher import QueueEntry
from fuseline_service.serving.worker import RunOutputs
from fuseline_service.tensors.raw_codec import Array
from fuseline_service.text.batches import model_inputs, split_by_length
from fuseline_service.text.tokenizer import Reading, Text, TextTokenizer, Tokens
from fuseline_service.worker.limits import response_too_large

T = TypeVar("T")

MAX_TEXTS = 2048  # as OpenAI allows

# Between turns, other requests get the thread and a deadline can end this one.
_TEXTS_IN_A_TURN = 32
_BYTES_IN_A_TOKEN = 5
_THREADS = ThreadPoolExecutor(4, "tokenizer")


@dataclass(frozen=True)
class Caller:
    """What a transport knows of a request besides its body."""

    registry: ModelRegistry
    metrics: RequestMetrics
    share: Share


@dataclass(frozen=True)
class TextRequest:
    task: Task
    model: str | None
    version: int | None
    timeout_ms: float | None
    texts: Sequence[Text]
    reading: Reading
    prompt_name: str | None = None
    dimensions: int | None = None


@dataclass(frozen=True)
class TextResult:
    model: str
    plan: TextPlan
    format: TextFormat
    rows: Array  # of float32, one for each text
    tokens: int


async def run_texts(request: TextRequest, caller: Caller) -> TextResult:
    name = request.model or only_model(caller.registry, request.task)
    attempt = Attempt(caller.registry, name, request.version, request.timeout_ms, caller.metrics)
    with attempt:
        async with asyncio.timeout(attempt.timeout_ms / 1000):
            built = attempt.deployment.built or await attempt.deployment.load()
            plan = check_task(name, built.plan.text, request.task)
            _check_sizes(request, plan, caller.registry.machine.settings.max_response_bytes)
            tokenizer = await attempt.deployment.tokenizer()
            reading = replace(request.reading, prompt=_prompt(request, plan, tokenizer.format))
            texts = await _tokenized(tokenizer, request.texts, reading, caller.share)
            rows = await _run(attempt, texts, tokenizer.format)
        caller.share.keep_answer(rows.nbytes)
    caller.metrics.input_tokens = count = sum(len(text.ids) for text in texts)
    return TextResult(name, plan, tokenizer.format, rows[:, : request.dimensions], count)


async def on_a_thread(tokenize: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_THREADS, tokenize)


def _check_sizes(request: TextRequest, plan: TextPlan, max_response_bytes: int) -> None:
    if not request.texts:
        raise ServiceError("invalid_input", "the list of texts is empty; send at least one")
    if len(request.texts) > MAX_TEXTS:
        message = f"the request has {len(request.texts):,} texts; send at most {MAX_TEXTS:,}"
        raise ServiceError("request_too_large", message)
    width = plan.dimensions or len(plan.labels)
    if (request.dimensions or 0) > width:
        message = f"`dimensions` is {request.dimensions}, but the model's vectors have {width}"
        raise ServiceError("invalid_input", message)
    if (size := len(request.texts) * width * 4) > max_response_bytes:
        raise response_too_large(size, max_response_bytes)


def _prompt(request: TextRequest, plan: TextPlan, form: TextFormat) -> str:
    name = plan.default_prompt if request.prompt_name is None else request.prompt_name
    if name is None:
        return ""
    if name not in plan.prompts:
        message = f"the model has no prompt {name[:200]!r}; {suggest(name, plan.prompts)}"
        raise ServiceError("invalid_input", message)
    if plan.prompts[name] and not form.pools_prompt:
        raise ServiceError(
            "unsupported_feature",
            "the model leaves a prompt's tokens out of its pooling (include_prompt is false),"
            " which Fuseline can't do; send the texts with no prompt",
        )
    return plan.prompts[name]


async def _tokenized(
    tokenizer: TextTokenizer, texts: Sequence[Text], reading: Reading, share: Share
) -> list[Tokens]:
    def turn(first: int) -> list[Tokens]:
        own = enumerate(texts[first : first + _TEXTS_IN_A_TURN], first)
        return [tokenizer.encode(text, number, reading) for number, text in own]

    found: list[Tokens] = []
    count = 0
    for first in range(0, len(texts), _TEXTS_IN_A_TURN):
        found += await on_a_thread(partial(turn, first))
        count += sum(len(text.ids) for text in found[first:])
        # A query is repeated for each document, so the tokens may outgrow the body.
        await share.grow_to(count * _BYTES_IN_A_TOKEN)
    return found


async def _run(attempt: Attempt, texts: Sequence[Tokens], form: TextFormat) -> Array:
    """Only a few batches are queued at a time, so other requests take turns with a large one."""
    deployment, settings = attempt.deployment, attempt.model.settings
    assert deployment.built
    signature = deployment.built.signature
    lengths = [form.fixed_length or len(text.ids) for text in texts]
    batches = split_by_length(lengths, deployment.rules)
    waiting = enumerate(batches)
    done: dict[int, RunOutputs] = {}
    waits: list[float] = []

    async def lane() -> None:
        for number, places in waiting:
            inputs = model_inputs([texts[place] for place in places], form, signature)
            entry = QueueEntry(inputs, [form.output], attempt.deadline)
            # A request that has been let in is not refused halfway.
            room = sys.maxsize if number else settings.max_queue
            done[number] = await deployment.pool.run(entry, room)
            waits.append(entry.started - entry.queued)

    others = [asyncio.create_task(lane()) for _ in range(min(settings.workers, len(batches) - 1))]
    try:
        await lane()
        await asyncio.gather(*others)
    finally:
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    runs = [done[number] for number in range(len(batches))]
    fallback = next((run.fallback for run in runs if run.fallback), None)
    attempt.ran(waits[0], sum(run.compute_seconds for run in runs), fallback)
    by_length = np.concatenate([run.tensors[form.output] for run in runs]).astype(np.float32)
    rows = np.empty_like(by_length)
    rows[np.concatenate(batches)] = by_length
    return rows
