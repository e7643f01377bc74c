"""What the service and a worker say to each other about generating. No message has an answer."""

from typing import Literal, TypeAlias

import msgspec

from fuseline_planner.contract.graph_events import GraphEvent
from fuseline_service.processes.frames import Failed, Message

Finish: TypeAlias = Literal["stop", "length"]


class Sampling(msgspec.Struct, frozen=True):
    temperature: float = 1
    top_p: float = 1
    top_k: int = 0  # 0 is no limit
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: tuple[int, ...] | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one


class Generate(Message, frozen=True):
    stream: int
    prompt: list[int]
    max_tokens: int
    end_ids: tuple[int, ...]
    sampling: Sampling
    budget: int  # the tokens in one step, from now on


class Cancel(Message, frozen=True):
    stream: int


class Token(msgspec.Struct, frozen=True, array_like=True):
    stream: int
    id: int
    finish: Finish | None = None  # if it is the last; with "stop" it is an end token, and no text
    logprob: float | None = None
    likeliest: tuple[tuple[int, float], ...] = ()
    reused: int = 0  # with a stream's first token: how many of its prompt's were in the cache


class CacheUse(msgspec.Struct, frozen=True, array_like=True):
    """In bytes."""

    used: int
    reusable: int  # it holds the prefixes of finished sequences, until it is needed
    free: int


class Capability(msgspec.Struct, frozen=True):
    context: int  # the model's, or what the whole cache holds if that is less
    vocabulary: int
    cache: CacheUse


class Stepped(Message, frozen=True):
    tokens: list[Token]
    failures: dict[int, Failed]  # by stream
    sequences: int  # that were in the step
    cache: CacheUse
    graph_events: tuple[GraphEvent, ...] = ()
