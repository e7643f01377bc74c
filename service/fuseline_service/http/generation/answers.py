"""A completion's pieces in OpenAI's forms: as one answer, or as a chunk for each."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

from fuseline_service.api.generation.completing import Completion, Piece
from fuseline_service.worker.step_messages import Token

_LEAST_LOGPROB = -9999.0  # JSON has no -inf


class Form(ABC):
    prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # of an answer, and of a chunk

    def __init__(self, completion: Completion, *, has_logprobs: bool) -> None:
        self._completion, self._has_logprobs = completion, has_logprobs
        self._sent = Counter[int]()  # characters, for each choice that has begun
        self._head = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": completion.model,
        }

    def answer(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        by_choice: list[list[Piece]] = [[] for _ in range(self._completion.choices)]
        for piece in pieces:
            by_choice[piece.choice].append(piece)
        choices = [self._choice(own, is_chunk=False) for own in by_choice]
        return {**self._head, "object": self.objects[0], "choices": choices, "usage": self._usage()}

    def chunk(self, piece: Piece) -> dict[str, Any] | None:
        """None if the piece has nothing to tell yet."""
        if not (piece.text or piece.finish or self._has_logprobs):
            return None
        choices = [self._choice([piece], is_chunk=True)]
        return {**self._head, "object": self.objects[1], "choices": choices}

    def usage_chunk(self) -> dict[str, Any]:
        return {**self._head, "object": self.objects[1], "choices": [], "usage": self._usage()}

    def _choice(self, pieces: Sequence[Piece], *, is_chunk: bool) -> dict[str, Any]:
        index, text = pieces[0].choice, "".join(piece.text for piece in pieces)
        choice = {
            "index": index,
            **self._text(text, is_chunk=is_chunk, is_first=index not in self._sent),
            "logprobs": self._logprobs(pieces, self._sent[index]) if self._has_logprobs else None,
            "finish_reason": pieces[-1].finish,
        }
        self._sent[index] += len(text)
        return choice

    def _usage(self) -> dict[str, Any]:
        counted = self._completion.metrics
        return {
            "prompt_tokens": counted.input_tokens,
            "completion_tokens": counted.output_tokens,
            "total_tokens": counted.input_tokens + counted.output_tokens,
            "prompt_tokens_details": {"cached_tokens": self._completion.reused_tokens},
        }

    def _spelled(self, token: Token) -> list[tuple[str, float]]:
        """The chosen token, and then the likeliest ones."""
        spell = self._completion.tokenizer.spelling
        pairs = ((token.id, token.logprob or 0), *token.likeliest)
        return [(spell(each), max(logprob, _LEAST_LOGPROB)) for each, logprob in pairs]

    @abstractmethod
    def _text(self, text: str, *, is_chunk: bool, is_first: bool) -> dict[str, Any]: ...

    @abstractmethod
    def _logprobs(self, pieces: Sequence[Piece], offset: int) -> dict[str, Any]: ...


class TextForm(Form):
    prefix, objects = "cmpl", ("text_completion", "text_completion")

    def _text(self, text: str, *, is_chunk: bool, is_first: bool) -> dict[str, Any]:
        return {"text": text}

    def _logprobs(self, pieces: Sequence[Piece], offset: int) -> dict[str, Any]:
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        lists: dict[str, list[Any]] = {name: [] for name in names}
        for piece in pieces:
            if piece.token:
                (spelling, logprob), *likeliest = self._spelled(piece.token)
                row = spelling, logprob, {spelling: logprob} | dict(likeliest[::-1]), offset
                for name, value in zip(names, row, strict=True):
                    lists[name].append(value)
            offset += len(piece.text)
        return lists


class ChatForm(Form):
    prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def _text(self, text: str, *, is_chunk: bool, is_first: bool) -> dict[str, Any]:
        message = {"role": "assistant", "content": text} if is_first else {"content": text}
        return {"delta" if is_chunk else "message": message}

    def _logprobs(self, pieces: Sequence[Piece], offset: int) -> dict[str, Any]:
        content = []
        for token in filter(None, (piece.token for piece in pieces)):
            chosen, *likeliest = (_entry(*pair) for pair in self._spelled(token))
            content.append(chosen | {"top_logprobs": likeliest})
        return {"content": content}


def _entry(spelling: str, logprob: float) -> dict[str, Any]:
    """A token that is part of a character has no text of its own, and is given no bytes."""
    is_text = "\N{REPLACEMENT CHARACTER}" not in spelling
    return {
        "token": spelling,
        "logprob": logprob,
        "bytes": [*spelling.encode()] if is_text else None,
    }
