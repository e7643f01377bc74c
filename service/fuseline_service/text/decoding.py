"""Decodes tokens one at a time, in whole characters.

The library's own stream fails on tokenizers that fall back to bytes, as SentencePiece's do: one
stray byte spoils the whole run of bytes around it, even those that were sent already.
"""

from collections.abc import Sequence

from tokenizers import CompiledTokenizer

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_LONGEST_TAIL = 16  # tokens of a prompt


class TokenDecoder:
    """Tokens are decoded after those before them, which decide whether a space comes between."""

    def __init__(self, tokenizer: CompiledTokenizer, prompt: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._pending: list[int] = []
        self._sent = 0  # characters, of the pending tokens
        for length in range(1, _LONGEST_TAIL + 1):  # a tail must not begin inside a character
            self._follow(list(prompt[-length:]))
            if self._text_before and _BROKEN not in self._text_before:
                break

    def add(self, token: int) -> str:
        """Returns the characters that it completes."""
        self._pending.append(token)
        joined = self._decode(self._before + self._pending)
        if joined.startswith(self._text_before):
            text = joined.removeprefix(self._text_before)
        else:
            text = self._decode(self._pending)
        whole = text.rstrip(_BROKEN)
        new, self._sent = whole[self._sent :], len(whole)
        if text and whole == text:
            self._follow(self._pending)
        return new

    def _follow(self, tokens: list[int]) -> None:
        self._before, self._text_before = tokens, self._decode(tokens)
        self._pending, self._sent = [], 0

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)
