"""From a request's texts or messages to token ids that the model can take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fuseline_service.api.text.running import on_a_thread
from fuseline_service.errors import ServiceError
from fuseline_service.text.templates import MOST_CHARACTERS, Render, TemplateRenderer
from fuseline_service.text.tokenizer import TextTokenizer
from fuseline_service.worker.step_messages import Capability

_MOST_MESSAGES = 1 << 14


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, str]]


Prompt: TypeAlias = str | list[int] | Chat  # a list holds the model's own token ids


async def prompt_ids(
    prompt: Prompt, tokenizer: TextTokenizer, renderer: TemplateRenderer, context: int
) -> tuple[list[int], bool]:
    """The prompt's ids, and whether they are complete: a huge text is read only in part."""
    if isinstance(prompt, list):
        return prompt, True
    if isinstance(prompt, str):
        return await on_a_thread(lambda: tokenizer.prompt(prompt, context, special_tokens=True))
    text = await _rendered(prompt, tokenizer, renderer)
    return await on_a_thread(lambda: tokenizer.prompt(text, context, special_tokens=False))


async def _rendered(chat: Chat, tokenizer: TextTokenizer, renderer: TemplateRenderer) -> str:
    form = tokenizer.format.chat
    if not (form and form.template):
        raise ServiceError(
            "unsupported_task",
            "the model has no chat template; use POST /v1/completions, or upload its folder with a"
            " chat_template.jinja",
        )
    size = sum(len(text) for message in chat.messages for text in message.values())
    if size > MOST_CHARACTERS or len(chat.messages) > _MOST_MESSAGES:
        raise ServiceError(
            "context_length_exceeded",
            f"the chat has {len(chat.messages):,} messages of {size:,} characters, and the limits"
            f" are {_MOST_MESSAGES:,} and {MOST_CHARACTERS:,}; shorten it",
        )
    return await renderer.render(Render(form.template, form.special_tokens, chat.messages))


def check_prompt(
    ids: Sequence[int], is_whole: bool, limits: Capability, model_context: int
) -> None:
    if not ids:
        raise ServiceError("invalid_input", "the prompt is empty, and has no tokens")
    if len(ids) >= limits.context:
        holder, remedy = "the model's context", "shorten it"
        if limits.context < model_context:
            holder = "the key-value cache"
            remedy = "shorten it, or raise the option max_cache_bytes"
        raise ServiceError(
            "context_length_exceeded",
            f"the prompt has {'' if is_whole else 'over '}{len(ids)} tokens, but {holder} holds"
            f" {limits.context} tokens, including the answer; {remedy}",
        )
    if (highest := max(ids)) >= limits.vocabulary:
        raise ServiceError(
            "invalid_input",
            f"the prompt has the token {highest}, but the model has {limits.vocabulary} tokens",
        )
