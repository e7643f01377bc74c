"""Reads a body for a completion, and refuses by name what Fuseline can't do."""

from typing import Any

from fuseline_service.api.generation.completing import CompletionRequest
from fuseline_service.api.generation.prompts import Chat, Prompt
from fuseline_service.errors import ServiceError
from fuseline_service.http.generation.schemas import ChatCompletion, TextCompletion
from fuseline_service.http.text import texts
from fuseline_service.worker.step_messages import Sampling

_DEFAULT_TEXT_TOKENS = 16  # as OpenAI has it; a chat goes on to the end of the context
_MOST_STOPS, _LONGEST_STOP = 16, 1024

# OpenAI's fields that Fuseline lacks, with the values besides null that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "logit_bias": ({},),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "store": (False,),
    "service_tier": ("auto", "default"),
    **dict.fromkeys(("audio", "prediction", "reasoning_effort", "web_search_options"), ()),
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def without_unsupported(given: dict[str, Any]) -> dict[str, Any]:
    for name, harmless in _UNSUPPORTED.items():
        if given.get(name) is not None and given[name] not in harmless:
            raise _unsupported(f"the field `{name}`")
    return {name: value for name, value in given.items() if name not in _UNSUPPORTED}


def completion_request(body: TextCompletion | ChatCompletion) -> CompletionRequest:
    max_tokens = body.max_completion_tokens or body.max_tokens
    prompts: list[Prompt]
    if isinstance(body, ChatCompletion):
        if body.top_logprobs and not body.logprobs:
            raise ServiceError("invalid_request", "`top_logprobs` needs `logprobs` to be true")
        prompts = [_chat(body.messages)]
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
    else:
        prompts, logprobs = [*texts.texts_or_ids(body.prompt, "prompt")], body.logprobs
        max_tokens = max_tokens or _DEFAULT_TEXT_TOKENS
    if not prompts:
        raise ServiceError("invalid_input", "the list of prompts is empty; send at least one")
    sampling = Sampling(
        temperature=1 if body.temperature is None else body.temperature,
        top_p=1 if body.top_p is None else body.top_p,
        top_k=max(body.top_k or 0, 0),
        presence_penalty=body.presence_penalty or 0,
        frequency_penalty=body.frequency_penalty or 0,
        seed=None if body.seed is None else (body.seed % 2**64,),
        logprobs=logprobs,
    )
    return CompletionRequest(
        model=body.model,
        version=body.version,
        timeout_ms=body.timeout_ms,
        prompts=prompts,
        choices=body.n or 1,
        max_tokens=max_tokens,
        sampling=sampling,
        stops=_stops(body.stop),
        ignore_eos=bool(body.ignore_eos),
    )


def _stops(given: Any) -> list[str]:
    stops = texts.texts(
        [given] if isinstance(given, str) else [] if given is None else given, "stop"
    )
    if len(stops) > _MOST_STOPS or any(len(stop) > _LONGEST_STOP for stop in stops):
        message = f"`stop` takes up to {_MOST_STOPS} strings of up to {_LONGEST_STOP:,} characters"
        raise ServiceError("invalid_input", message)
    return [stop for stop in stops if stop]


def _chat(given: Any) -> Chat:
    if not (isinstance(given, list) and given and all(isinstance(each, dict) for each in given)):
        message = '`messages` must be a list of at least one {"role": ..., "content": ...}'
        raise ServiceError("invalid_input", message)
    return Chat([_message(each, f"messages[{place}]") for place, each in enumerate(given)])


def _message(given: dict[str, Any], field: str) -> dict[str, str]:
    role = texts.text(given.get("role"), f"{field}.role")
    if role in ("tool", "function"):
        raise _unsupported(f"the role {role!r} in `{field}`")
    if role not in _ROLES:
        known = ", ".join(_ROLES)
        raise ServiceError("invalid_input", f"`{field}.role` is {role[:50]!r}; use one of {known}")
    # Clients send an answer back as they got it, with null in the fields that it did not use.
    for name in given.keys() - {"role", "content", "name"}:
        if given[name] not in (None, []):
            raise _unsupported(f"the field `{field}.{name[:50]}`")
    message = {"role": _ROLES[role], "content": _content(given.get("content"), f"{field}.content")}
    if given.get("name") is not None:
        message["name"] = texts.text(given["name"], f"{field}.name")
    return message


def _content(given: Any, field: str) -> str:
    if not isinstance(given, list):
        return texts.text(given, field)
    parts = []
    for place, part in enumerate(given):
        if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
            raise ServiceError(
                "invalid_input", f"`{field}[{place}]` must be an object with a `type`"
            )
        if kind != "text":
            raise _unsupported(f"a part of the type {kind[:50]!r} in `{field}`")
        parts.append(texts.text(part.get("text"), f"{field}[{place}].text"))
    return "\n".join(parts)


def _unsupported(what: str) -> ServiceError:
    return ServiceError("unsupported_feature", f"Fuseline does not support {what}; leave it out")
