"""The bodies of the completion routes. Every field here is public."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from fuseline_service.http.text.schemas import Count, Ignored

Penalty = Annotated[float, Field(ge=-2, le=2)]
Likeliest = Annotated[int, Field(ge=0, le=20)]
Finish = Literal["stop", "length"]


class StreamOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    include_usage: bool | None = Field(None, description="Adds a last chunk, with the usage.")
    include_obfuscation: Ignored = None


class GenerationBody(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str | None = Field(None, description="Optional if only one model can generate.")
    version: int | None = None
    timeout_ms: float | None = Field(None, gt=0, description="The longest wait for each token.")
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = Field(None, description="Overrides `max_tokens`.")
    temperature: float | None = Field(None, ge=0, le=2, description="1 by default; 0 is greedy.")
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=2**31, description="0 and -1 are no limit.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Any = Field(None, description="A string, or a list of up to 16.")
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    n: Count | None = None
    ignore_eos: bool | None = Field(None, description="Goes on past the model's end tokens.")
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: Ignored = None
    metadata: Ignored = None
    safety_identifier: Ignored = None  # OpenAI's client has these two in place of `user`
    prompt_cache_key: Ignored = None


class TextCompletion(GenerationBody):
    prompt: Any = Field(description="A text or the model's own token ids, or a list of those.")
    logprobs: Likeliest | None = None


class ChatCompletion(GenerationBody):
    messages: Any = Field(description='A list of {"role": ..., "content": ...}.')
    logprobs: bool | None = None
    top_logprobs: Likeliest | None = None


class PromptDetails(BaseModel):
    cached_tokens: int


class CompletionUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class _Answer(BaseModel):
    id: str
    created: int
    model: str
    usage: CompletionUsage


class TextChoice(BaseModel):
    index: int
    text: str
    logprobs: dict[str, list[Any]] | None
    finish_reason: Finish


class TextAnswer(_Answer):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str


class ChatChoice(BaseModel):
    index: int
    message: AssistantMessage
    logprobs: dict[str, list[Any]] | None
    finish_reason: Finish


class ChatAnswer(_Answer):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
