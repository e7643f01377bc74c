"""Runs a request for completions, and gives its answers piece by piece."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from fuseline_service import tracing
from fuseline_service.api.attempt import Attempt
from fuseline_service.api.generation.prompts import Chat, Prompt, check_prompt, prompt_ids
from fuseline_service.api.text.choosing import check_task, only_model
from fuseline_service.api.text.running import Caller
from fuseline_service.errors import ServiceError
from fuseline_service.serving.streams import Running
from fuseline_service.text.answers import AnswerText
from fuseline_service.text.tokenizer import TextTokenizer
from fuseline_service.worker.step_messages import Finish, Generate, Sampling, Token

MAX_CHOICES = 128

_BYTES_IN_A_TOKEN = 40  # of a prompt, as Python's integers
_BYTES_IN_A_LOGPROB = 400  # as the objects of an answer


@dataclass(frozen=True)
class CompletionRequest:
    model: str | None
    version: int | None
    timeout_ms: float | None
    prompts: Sequence[Prompt]
    choices: int  # for each prompt
    max_tokens: int | None
    sampling: Sampling
    stops: Sequence[str]
    ignore_eos: bool


class Piece(NamedTuple):
    choice: int
    text: str
    token: Token | None  # None for the token that ends an answer, which has no text
    finish: Finish | None


class Completion:
    """Iterate over it for the pieces of all its choices, in the order in which they come."""

    def __init__(
        self,
        attempt: Attempt,
        running: Running,
        texts: Sequence[AnswerText],
        tokenizer: TextTokenizer,
        request: CompletionRequest,
        caller: Caller,
    ) -> None:
        self.model, self.tokenizer, self.choices = attempt.model.name, tokenizer, len(texts)
        self.metrics = caller.metrics  # which count its tokens
        self.reused_tokens = 0
        self._attempt, self._running, self._texts = attempt, running, texts
        self._request, self._machine = request, caller.registry.machine
        self._unfinished = set(range(len(texts)))
        self._last_at: dict[int, float] = {}  # by choice
        self.begun_at, self.first_token_at = time.monotonic(), 0.0

    def __aiter__(self) -> AsyncIterator[Piece]:
        return self

    async def __anext__(self) -> Piece:
        while self._unfinished:
            choice, token = await self._next_token()
            if choice in self._unfinished:  # a few more may follow a stop string
                self._count(choice, token)
                return self._piece(choice, token)
        first = self.first_token_at
        self._attempt.ran(first - self.begun_at, time.monotonic() - first, None)
        raise StopAsyncIteration

    async def _next_token(self) -> tuple[int, Token]:
        """Without a deadline of its own, a request waits for as long as its worker takes steps."""
        seconds = self._attempt.timeout_ms / 1000
        while True:
            try:
                async with asyncio.timeout(seconds):
                    return await self._running.next_token()
            except TimeoutError:
                if self._request.timeout_ms or self._running.seconds_since_step >= seconds:
                    raise

    def _count(self, choice: int, token: Token) -> None:
        now, labels = time.perf_counter(), (self.model, self._attempt.number)
        if not self._last_at:
            self.first_token_at = time.monotonic()
            self._machine.metrics.first_token(*labels, now - self.metrics.start)
        if choice in self._last_at:
            self._machine.metrics.next_token(*labels, now - self._last_at[choice])
        elif choice % self._request.choices == 0:
            self.reused_tokens += token.reused
        self._last_at[choice] = now
        self.metrics.output_tokens += 1

    def _piece(self, choice: int, token: Token) -> Piece:
        answer, is_end = self._texts[choice], token.finish == "stop"
        text = "" if is_end else answer.add(token.id)
        if finish := "stop" if answer.stopped else token.finish:
            text += answer.rest()
            self._unfinished.remove(choice)
            self._running.stop(choice)
        return Piece(choice, text, None if is_end else token, finish)


@asynccontextmanager
async def start_completion(request: CompletionRequest, caller: Caller) -> AsyncIterator[Completion]:
    """Answers that are unfinished when the `async with` block ends are cancelled."""
    registry, machine = caller.registry, caller.registry.machine
    name = request.model or only_model(registry, "generate")
    with Attempt(registry, name, request.version, request.timeout_ms, caller.metrics) as attempt:
        deployment, settings = attempt.deployment, attempt.model.settings
        if (count := len(request.prompts) * request.choices) > MAX_CHOICES:
            message = f"the request asks for {count:,} answers; ask for at most {MAX_CHOICES}"
            raise ServiceError("invalid_request", message)
        async with asyncio.timeout(attempt.timeout_ms / 1000):
            built = deployment.built or await deployment.load()
            context = check_task(name, built.plan.text, "generate").max_length or 0
            tokenizer = await deployment.tokenizer()
            prompts = []
            for prompt in request.prompts:
                prompts.append(await prompt_ids(prompt, tokenizer, machine.templates, context))
                await caller.share.grow_to(sum(len(ids) for ids, _ in prompts) * _BYTES_IN_A_TOKEN)
            most_tokens = min(request.max_tokens or context, context)
            await _reserve_answer(request, count * most_tokens, caller)
            streams = await deployment.pool.streams_for(prompts[0][0], settings.max_queue)
        for ids, is_whole in prompts:
            check_prompt(ids, is_whole, streams.capability, context)
        assert tokenizer.format.chat
        end_ids = () if request.ignore_eos else tokenizer.format.chat.end_ids
        budget, orders, texts = deployment.machine.budget(settings), [], []
        for prompt, (ids, _) in zip(request.prompts, prompts, strict=True):
            for choice in range(request.choices):
                seed = request.sampling.seed and (*request.sampling.seed, choice)
                sampling = replace(request.sampling, seed=seed)
                orders.append(Generate(0, ids, most_tokens, end_ids, sampling, budget))
                # A chat's answer is a text of its own, so its first word has no space before it.
                decoder = tokenizer.decoder(() if isinstance(prompt, Chat) else ids)
                texts.append(AnswerText(decoder, request.stops))
        caller.metrics.input_tokens = sum(len(ids) for ids, _ in prompts)
        with streams.start(orders) as running:
            completion = Completion(attempt, running, texts, tokenizer, request, caller)
            try:
                yield completion
            finally:
                if tracing.tracer:
                    tracing.record_wait_and_run(completion.begun_at, completion.first_token_at)


async def _reserve_answer(request: CompletionRequest, tokens: int, caller: Caller) -> None:
    """Log probabilities can make an answer far larger than its request."""
    if request.sampling.logprobs is None:
        return
    size = tokens * (request.sampling.logprobs + 1) * _BYTES_IN_A_LOGPROB
    if size > (limit := caller.registry.machine.settings.max_response_bytes):
        raise ServiceError(
            "response_too_large",
            f"the log probabilities could come to {size:,} bytes, and the limit is {limit:,};"
            " lower `max_tokens`, `n`, `logprobs` or `top_logprobs`",
        )
    await caller.share.grow_to(size)
