"""A model's tokenizer, with the limits on a text's length. It blocks, so call it on a thread."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from tokenizers import Tokenizer, Truncation

from fuseline_planner.contract.text import BUILT_TOKENIZER, TextFormat
from fuseline_service.errors import ServiceError
from fuseline_service.tensors.raw_codec import Array
from fuseline_service.text.decoding import TokenDecoder

Text: TypeAlias = str | tuple[str, str] | list[int]  # a list holds the model's own token ids
Side: TypeAlias = Literal["left", "right"]

# Tokenising takes up to 100 bytes for a character, so only as much of a long text is read as it
# takes to fill the model's length. The tokens near the cut may differ, and are never used.
_FIRST_CHARACTERS, _MOST_CHARACTERS = 1 << 13, 1 << 20
_CHARACTERS_PER_TOKEN = 16
_SPARE_TOKENS = 256
_MOST_COUNTED_CHARACTERS = 1 << 18  # of a prompt, to tell its client by how much it is too long


class Tokens(NamedTuple):
    ids: Array
    type_ids: Array


@dataclass(frozen=True)
class Reading:
    """How one request's texts are read."""

    truncate: bool = True
    side: Side = "right"  # where tokens are dropped
    prompt: str = ""
    most_of_second: int | None = None  # tokens of the second text of a pair


class TextTokenizer:
    def __init__(self, built: Path, max_length: int) -> None:
        self.format = TextFormat.read(built)
        self._tokenizer = Tokenizer.from_file(built / BUILT_TOKENIZER).compile()
        self._max_length = max_length

    def encode(self, text: Text, number: int, reading: Reading) -> Tokens:
        """`number` is the text's index in its request, which error messages quote."""
        if isinstance(text, list):
            ids = np.array(text, np.int64)
            if (highest := ids.max(initial=0)) > self.format.highest_id:
                raise ServiceError(
                    "invalid_input",
                    f"text {number} has the token id {highest}, but the model's ids end at"
                    f" {self.format.highest_id}; send the texts, or its own tokenizer's ids",
                )
            tokens = Tokens(ids, np.zeros_like(ids))
        else:
            tokens = self._encode(text, number, reading)
        if not len(tokens.ids):
            raise ServiceError("invalid_input", f"text {number} is empty, and has no tokens")
        if len(tokens.ids) > self._max_length:
            remedy = "shorten it" if isinstance(text, list) else "shorten it, or allow `truncate`"
            raise ServiceError(
                "text_too_long",
                f"text {number} has more than the {self._max_length} tokens that the model takes;"
                f" {remedy}",
            )
        return tokens

    def prompt(self, text: str, context: int, *, special_tokens: bool) -> tuple[list[int], bool]:
        """The prompt's ids, and whether they are complete: a huge text is read only in part."""
        is_huge = len(text) > max(_MOST_COUNTED_CHARACTERS, _CHARACTERS_PER_TOKEN * context)
        kept = self._enough_of(text, 0, "right") if is_huge else text
        try:
            ids = self._tokenizer.encode(kept, add_special_tokens=special_tokens).ids
        except Exception as error:  # the library has no class for its errors
            message = f"the model's tokenizer can't read the prompt: {error}"
            raise ServiceError("invalid_input", message) from None
        return ids, len(kept) == len(text)

    def decoder(self, before: Sequence[int]) -> TokenDecoder:
        """A decoder for the tokens that follow `before`. Each takes a few microseconds."""
        return TokenDecoder(self._tokenizer, before)

    def spelling(self, token: int) -> str:
        """A token's text. It is decoded twice over, as some tokenizers drop a leading space."""
        once, twice = (
            self._tokenizer.decode([token] * n, skip_special_tokens=False) for n in (1, 2)
        )
        return twice[len(once) :]

    def _encode(self, text: str | tuple[str, str], number: int, reading: Reading) -> Tokens:
        parts = [reading.prompt + text] if isinstance(text, str) else list(text)
        parts = [self._enough_of(part, number, reading.side) for part in parts]
        if self.format.lowercase:
            parts = [part.lower() for part in parts]
        truncation = Truncation(self._max_length + (not reading.truncate), direction=reading.side)
        if reading.most_of_second is not None:
            length = len(self._tokenizer.encode((parts[0], ""))) + reading.most_of_second
            if length <= self._max_length:
                truncation = Truncation(length, "only_second", reading.side)
        try:
            found = self._tokenizer.encode(
                parts if len(parts) > 1 else parts[0], truncation=truncation
            )
        except Exception as error:  # the library has no class for its errors
            message = f"the model's tokenizer can't read text {number}: {error}"
            raise ServiceError("invalid_input", message) from None
        return Tokens(np.array(found.ids, np.int32), np.array(found.type_ids, np.int8))

    def _enough_of(self, text: str, number: int, side: Side) -> str:
        size = max(_FIRST_CHARACTERS, _CHARACTERS_PER_TOKEN * self._max_length)
        while size < len(text):
            kept = text[:size] if side == "right" else text[-size:]
            if len(self._tokenizer.encode(kept)) > self._max_length + _SPARE_TOKENS:
                return kept
            if size >= _MOST_CHARACTERS:
                raise ServiceError(
                    "text_too_long",
                    f"text {number} has {len(text):,} characters, and {size:,} of them give hardly"
                    " any tokens; remove its long runs of white space or of unknown characters",
                )
            size = min(size * 4, _MOST_CHARACTERS)
        return text
