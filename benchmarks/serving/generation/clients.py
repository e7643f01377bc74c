"""Prompts, and the ways to have them continued: by a server's stream, or by a library."""

import http.client
import json
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple, TypeAlias

from tokenizers import Tokenizer

from benchmarks.cpu.race import Contender
from benchmarks.prose import paragraphs
from benchmarks.serving.measurements import Bench
from benchmarks.serving.servers import Server
from examples.local_service import local_service


class Answer(NamedTuple):
    text: str
    first: float  # seconds until its first token
    last: float


# It continues prompts of one length, all at once and greedily, by so many tokens each.
Generate: TypeAlias = Callable[[Sequence[list[int]], int], list[Answer]]


class Prose:
    """Token ids of English. No two prompts start alike, so no cached prefix is of use."""

    def __init__(self, folder: Path) -> None:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
        self._ids = tokenizer.encode("\n".join(paragraphs(200))).ids

    def prompt(self, number: int, length: int) -> list[int]:
        start = (number * 11 + length) % (len(self._ids) - length)
        return self._ids[start : start + length]


@contextmanager
def fuseline(bench: Bench) -> Iterator[Server]:
    model = f"m={bench.decoder.resolve()}"
    flags = ("--device", "cpu", "--threads", str(bench.threads), "--model", model)
    with local_service(bench.scratch, *flags) as service:
        yield Server(service.client.base_url.port, service.process.pid)


@contextmanager
def stream(port: int, prompt: list[int], tokens: int) -> Iterator[http.client.HTTPResponse]:
    """It is left as soon as the first token has come."""
    body = {"model": "m", "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body).encode(), headers)
        with connection.getresponse() as response:
            if response.status != 200:
                raise SystemExit(f"a request failed: {response.read().decode()}")
            response.peek(1)
            yield response


def served(port: int) -> Generate:
    def one(prompt: list[int], tokens: int) -> Answer:
        start = time.perf_counter()
        with stream(port, prompt, tokens) as response:
            first, events, last = time.perf_counter(), response.read(), time.perf_counter()
        lines = (line for line in events.splitlines() if line.startswith(b"data: {"))
        chunks = [json.loads(line.removeprefix(b"data: ")) for line in lines]
        if chunks[-1].get("usage", {}).get("completion_tokens") != tokens:
            raise SystemExit(f"an answer of {tokens} tokens ended with {chunks[-1]}")
        text = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
        return Answer(text, first - start, last - start)

    def generate(prompts: Sequence[list[int]], tokens: int) -> list[Answer]:
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: one(prompt, tokens), prompts))

    return generate


def in_process(ask: Contender) -> Generate:
    def generate(prompts: Sequence[list[int]], tokens: int) -> list[Answer]:
        found = ask(prompts=prompts, tokens=tokens)
        return [Answer(text, found["first"], found["last"]) for text in found["texts"]]

    return generate
