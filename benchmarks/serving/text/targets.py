"""The two kinds of contender: a server with OpenAI's route, and a library in a child process."""

import base64
import json
from collections.abc import Callable, Sequence

import numpy as np

from benchmarks.cpu.race import Contender
from benchmarks.serving.load import Tally, Target

Check = Callable[[int, np.ndarray], None]


class EmbeddingRoute(Target):
    @staticmethod
    def encode(model: str, texts: Sequence[str]) -> bytes:
        body = json.dumps({"model": model, "input": texts, "encoding_format": "base64"})
        return (
            "POST /v1/embeddings HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}"
        ).encode()

    @staticmethod
    def decode(head: bytes, body: memoryview) -> np.ndarray:
        items = json.loads(bytes(body))["data"]
        return np.array([np.frombuffer(base64.b64decode(x["embedding"]), "<f4") for x in items])


class Library:
    """It is driven as a `Target` is."""

    def __init__(self, ask: Contender, requests: Sequence[Sequence[str]], check: Check) -> None:
        self._ask, self._requests, self._check, self._sent = ask, requests, check, 0

    def warm(self, clients: int) -> None:
        self.drive(Tally(), clients, seconds=0, at_least=len(self._requests))

    def drive(self, tally: Tally, clients: int, seconds: float, at_least: int = 1) -> None:
        order = {"clients": clients, "seconds": seconds, "at_least": at_least}
        found = self._ask(requests=self._requests, first=self._sent, **order)
        self._sent += len(found["latencies"])
        tally.latencies += found["latencies"]
        tally.rates.append(len(found["latencies"]) / found["seconds"])
        tally.seconds += found["seconds"]
        for index, vectors in found["answers"]:
            self._check(index, np.array(vectors))
