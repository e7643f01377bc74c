"""Turns an answer's tokens into text as they come, and ends it at a stop string."""

from collections.abc import Sequence

from fuseline_service.text.decoding import TokenDecoder


class AnswerText:
    """Holds back an incomplete character, and any text that may be the start of a stop string."""

    def __init__(self, decoder: TokenDecoder, stops: Sequence[str]) -> None:
        self._decoder, self._stops = decoder, stops
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        """Returns the text that is certain now."""
        text = self._held + self._decoder.add(token)
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        certain = next(
            start
            for start in range(len(text) + 1)
            if start == len(text) or any(stop.startswith(text[start:]) for stop in self._stops)
        )
        self._held = text[certain:]
        return text[:certain]

    def rest(self) -> str:
        """The text still held back when the answer ends, which was not a stop string after all."""
        return self._held
