"""Reads what generating needs of the companion files: the chat template, stop tokens, context."""

from typing import Any

from jinja2 import TemplateSyntaxError
from pydantic import BaseModel
from tokenizers import CompiledTokenizer

from fuseline_planner.contract.chat import compile_template
from fuseline_planner.contract.text import ChatFormat
from fuseline_planner.text.companions import Companions, damaged

_TOKENIZER_CONFIG, _JINJA, _JSON = (
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
)
_LONGEST_TEMPLATE = 1 << 18  # characters; the longest known have a tenth of that
_DEFAULT_CONTEXT, _LONGEST_CONTEXT = 2048, 1 << 17


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _TokenizerConfig(BaseModel, extra="allow"):
    chat_template: str | list[_NamedTemplate] | None = None


class _Limits(BaseModel):
    """transformers and onnxruntime-genai have their own files and names for these."""

    eos_token_id: int | list[int] | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    context_length: int | None = None


class _GenaiConfig(BaseModel):
    model: _Limits = _Limits()


def chat_format(files: Companions, tokenizer: CompiledTokenizer) -> ChatFormat:
    special = _special_tokens(files)
    named = (tokenizer.token_to_id(special["eos_token"]),) if "eos_token" in special else ()
    stated = (each.eos_token_id for each in _limits(files))
    ends = {end for ids in (*stated, *named) for end in (ids if isinstance(ids, list) else [ids])}
    return ChatFormat(
        template=_template(files),
        special_tokens=special,
        end_ids=tuple(sorted(end for end in ends if end is not None)),
    )


def stated_context(files: Companions) -> int:
    lengths = [
        length
        for each in _limits(files)
        for length in (each.max_position_embeddings, each.n_positions, each.context_length)
        if length and length > 1
    ]
    return min(*lengths, _LONGEST_CONTEXT) if lengths else _DEFAULT_CONTEXT


def _limits(files: Companions) -> list[_Limits]:
    own = [files.read_optional(name, _Limits) for name in ("config.json", "generation_config.json")]
    return [*own, files.read_optional("genai_config.json", _GenaiConfig).model]


def _special_tokens(files: Companions) -> dict[str, str]:
    """Such as `bos_token`, which templates read."""
    fields: dict[str, Any] = {}
    for name in ("special_tokens_map.json", _TOKENIZER_CONFIG):
        fields |= files.read_optional(name, _TokenizerConfig).model_extra or {}
    texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in fields.items()}
    return {k: v for k, v in texts.items() if k.endswith("_token") and isinstance(v, str)}


def _template(files: Companions) -> str | None:
    name = next((name for name in (_JINJA, _JSON) if name in files), _TOKENIZER_CONFIG)
    if name == _JINJA:
        source: str | None = files.text(name).replace("\r\n", "\n")
    elif isinstance(given := files.read_optional(name, _TokenizerConfig).chat_template, list):
        source = next((each.template for each in given if each.name == "default"), None)
    else:
        source = given
    if not source:
        return None
    if len(source) > _LONGEST_TEMPLATE:
        raise damaged(name, f"its chat template has more than {_LONGEST_TEMPLATE:,} characters")
    try:
        compile_template(source)
    except TemplateSyntaxError as error:
        raise damaged(name, f"line {error.lineno} of its chat template: {error.message}") from None
    except RecursionError:
        raise damaged(name, "its chat template is nested too deeply") from None
    return source
