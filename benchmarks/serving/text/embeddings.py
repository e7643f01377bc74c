"""The race: 64 paragraphs of prose, in one request and then one by one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.cpu.race import contender
from benchmarks.prose import paragraphs
from benchmarks.serving.measurements import Bench, table
from benchmarks.serving.servers import llama_cpp
from benchmarks.serving.text.targets import Check, EmbeddingRoute, Library
from examples.checkpoint import REPOSITORY
from examples.local_service import local_service
from fuseline_service.cli.sources import Source

Requests = Sequence[Sequence[str]]
Entry = Callable[[Requests, Check], EmbeddingRoute | Library]

_CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"
_PARAGRAPHS = 64
_LEAST_COSINE = 0.99  # below this a contender is broken, not just less accurate
_STOCK, _SORTED = "stock ORT, padded batches of 32", "stock ORT, sorted by length"
_LIBRARIES = {_STOCK: "padded", _SORTED: "by_length", "fastembed": "fastembed"}


def embeddings(bench: Bench) -> Iterator[str]:
    """MiniLM, from 64 paragraphs of prose to their vectors"""
    texts = paragraphs(_PARAGRAPHS)
    with ExitStack() as stack:
        entries = _started(bench, stack)
        right: dict[int, np.ndarray] = {}
        entries[_STOCK]([texts], right.__setitem__).warm(1)
        yield "All in one request:\n"
        yield from _race(bench, entries, [texts], [right[0]], clients=1)
        del entries[_SORTED]
        for clients in (1, 16):
            yield f"One in each request, {clients} at a time:\n"
            yield from _race(bench, entries, [[t] for t in texts], right[0][:, None], clients)


def _started(bench: Bench, stack: ExitStack) -> dict[str, Entry]:
    python, here = str(bench.text_peers / "bin/python"), Path(__file__).parent
    folder = Source.parse(f"hf://{REPOSITORY}").locate().model.parents[1]

    flags = ["--device", "cpu", "--threads", str(bench.threads)]
    for name in ("int8", "fp32"):
        flags += ["--model", f"{name}=hf://{REPOSITORY}?pooling=mean&precision={name}"]
    port = stack.enter_context(local_service(bench.scratch, *flags)).client.base_url.port
    entries: dict[str, Entry] = {
        f"Fuseline, {name}": partial(EmbeddingRoute, port, name) for name in ("int8", "fp32")
    }
    for label, kind in _LIBRARIES.items():
        child = contender(kind, folder, bench.threads, python, script=here / "library.py")
        entries[label] = partial(Library, stack.enter_context(child))
    for name in ("q8_0", "f16"):
        server = llama_cpp(
            bench.llama_cpp, bench.gguf(_CHECKPOINT, name), bench.threads, 16, 512, "--embeddings"
        )
        entries[f"llama.cpp, {name}"] = partial(
            EmbeddingRoute, stack.enter_context(server).port, name
        )
    return entries


def _race(
    bench: Bench,
    entries: Mapping[str, Entry],
    requests: Requests,
    right: Sequence[np.ndarray],
    clients: int,
) -> Iterator[str]:
    least = dict.fromkeys(entries, 1.0)

    def check(label: str, index: int, vectors: np.ndarray) -> None:
        a, b = vectors.astype(float), right[index]
        cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
        if not cosines.min() >= _LEAST_COSINE:
            raise SystemExit(f"{label} has a cosine of {cosines.min():.4f} with stock ORT's vector")
        least[label] = min(least[label], cosines.min())

    targets = {label: entry(requests, partial(check, label)) for label, entry in entries.items()}
    tallies, size = bench.in_turn(targets, clients), len(requests[0])
    rows = [
        (
            label,
            f"{t.rate * size:.0f} ({min(t.rates) * size:.0f} to {max(t.rates) * size:.0f})",
            f"{t.rate / tallies[_STOCK].rate:.2f}",
            f"{t.ms(50):.1f}",
            f"{least[label]:.6f}",
        )
        for label, t in tallies.items()
    ]
    columns = ("", "texts/s (range of the turns)", "x stock ORT", "median, ms", "least cosine")
    yield from table(columns, rows)
