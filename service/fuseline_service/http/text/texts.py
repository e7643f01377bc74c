"""Reads the texts out of a body's field, in each of the forms that clients send."""

from typing import Any

from fuseline_service.errors import ServiceError
from fuseline_service.text.tokenizer import Text

_TIKTOKEN = (
    "`input` holds token ids, which are those of OpenAI's tokenizer and mean nothing to this model;"
    " send the texts. With LangChain, use OpenAIEmbeddings(check_embedding_ctx_length=False)"
)
_MOST_ID = 2**31 - 1


def text(given: Any, field: str) -> str:
    if not isinstance(given, str):
        raise _invalid(f"`{field}` must be a string")
    try:
        given.encode()
    except UnicodeEncodeError as error:
        raise _invalid(
            f"`{field}` is not valid Unicode: it has half of a surrogate pair at character"
            f" {error.start}, as if it was cut in the middle of an emoji"
        ) from None
    return given


def texts(given: Any, field: str) -> list[str]:
    if not isinstance(given, list):
        raise _invalid(f"`{field}` must be a list of strings")
    return [text(item, f"{field}[{place}]") for place, item in enumerate(given)]


def documents(given: Any) -> list[str]:
    def one(item: Any, field: str) -> str:
        is_object = isinstance(item, dict)
        return text(item.get("text"), f"{field}.text") if is_object else text(item, field)

    if not isinstance(given, list):
        raise _invalid('`documents` must be a list of strings, or of {"text": ...}')
    return [one(item, f"documents[{place}]") for place, item in enumerate(given)]


def openai_input(given: Any) -> list[str]:
    if _is_ids(given) or (isinstance(given, list) and given and _is_ids(given[0])):
        raise _invalid(_TIKTOKEN)
    return texts(given, "input") if isinstance(given, list) else [text(given, "input")]


def texts_or_ids(given: Any, name: str) -> list[str | list[int]]:
    def one(item: Any, field: str) -> str | list[int]:
        if _is_ids(item):
            return list(item)
        if not isinstance(item, str):
            raise _invalid(f"`{field}` must be a string, or a list of token ids from 0 up")
        return text(item, field)

    if _is_ids(given) or not isinstance(given, list):
        return [one(given, name)]
    return [one(item, f"{name}[{place}]") for place, item in enumerate(given)]


def texts_or_pairs(given: Any, *, lists_are_batches: bool) -> tuple[list[Text], bool]:
    """The texts, and whether they are a batch. To text-embeddings-inference, [a, b] is a pair."""
    has_lists = isinstance(given, list) and any(isinstance(item, list) for item in given)
    if isinstance(given, list) and (lists_are_batches or has_lists or not given):
        return [_text_or_pair(item, f"inputs[{place}]") for place, item in enumerate(given)], True
    return [_text_or_pair(given, "inputs")], False


def _text_or_pair(given: Any, field: str) -> Text:
    if not isinstance(given, list):
        return text(given, field)
    match texts(given, field):
        case [only]:
            return only
        case [first, second]:
            return first, second
    raise _invalid(
        f"`{field}` has {len(given)} strings, but a list of strings is one text or one pair;"
        ' send several texts as [["first"], ["second"], ...]'
    )


def _is_ids(given: Any) -> bool:
    is_list = isinstance(given, list) and bool(given)
    return is_list and all(type(item) is int and 0 <= item <= _MOST_ID for item in given)


def _invalid(message: str) -> ServiceError:
    return ServiceError("invalid_input", message)
