"""The bodies of the text routes. Every field here is public."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from fuseline_planner.contract.text import Task

Count = Annotated[int, Field(ge=1, le=2**31)]
Ignored = Annotated[Any, Field(description="Accepted, and ignored.")]


class TextBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str | None = Field(None, description="Optional if only one model has the task.")
    version: int | None = None
    timeout_ms: float | None = Field(None, gt=0, allow_inf_nan=False)
    truncate: bool | None = Field(None, description="If false, a text that is too long is refused.")
    truncation_direction: Literal["right", "left", "Right", "Left"] | None = None


class _Embedding(TextBody):
    dimensions: Count | None = Field(None, description="Truncates each vector to this length.")
    prompt_name: str | None = Field(None, description="One of the model's own prompts.")


class OpenAIEmbeddings(_Embedding):
    input: Any = Field(description="A text, or a list of up to 2,048.")
    encoding_format: Literal["float", "base64"] | None = None
    user: Ignored = None


class Embed(_Embedding):
    inputs: Any = Field(description="A text or the model's own token ids, or a list of those.")
    normalize: bool | None = Field(None, description="Unless it is false, vectors have length 1.")
    encoding_format: Literal["float"] | None = None


class _Reranking(TextBody):
    query: Any = Field(description="A text.")
    top_n: Count | None = None
    raw_scores: bool | None = Field(None, description="Gives logits in place of their sigmoid.")


class CohereRerank(_Reranking):
    documents: Any = Field(description='A list of texts, or of {"text": ...}.')
    return_documents: bool | None = None
    max_tokens_per_doc: Count | None = None
    priority: Ignored = None


class Rerank(_Reranking):
    texts: Any = Field(description="A list of texts.")
    return_text: bool | None = None


class PredictParameters(BaseModel):
    model_config = ConfigDict(extra="forbid")

    top_k: Count | None = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None


class Predict(TextBody):
    inputs: Any = Field(description="A text, a pair as [a, b], or a list of [a] and [a, b].")
    raw_scores: bool | None = None
    parameters: PredictParameters | None = Field(
        None,
        description="As huggingface_hub sends it. With it, a list of texts is a batch rather than"
        " a pair, and the answer has one list for each text.",
    )


class Usage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(BaseModel):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: Usage


class Document(BaseModel):
    text: str


class RankedDocument(BaseModel):
    index: int
    relevance_score: float
    document: Document | None = None


class Ranking(BaseModel):
    id: str
    model: str
    results: list[RankedDocument]
    usage: Usage


class Rank(BaseModel):
    index: int
    score: float
    text: str | None = None


class Prediction(BaseModel):
    label: str
    score: float


class OpenAIModel(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "fuseline"
    tasks: tuple[Task, ...]


class OpenAIModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[OpenAIModel]


class OpenAIFault(BaseModel):
    message: str
    type: str
    param: None
    code: str


class OpenAIError(BaseModel):
    error: OpenAIFault
