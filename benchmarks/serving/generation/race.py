"""The race: one client, eight clients, a prompt alone, and short and long contexts."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median

import numpy as np
import onnx

from benchmarks.cpu.race import contender
from benchmarks.serving.generation.clients import (
    Answer,
    Generate,
    Prose,
    fuseline,
    in_process,
    served,
)
from benchmarks.serving.measurements import OURS, Bench, table
from benchmarks.serving.servers import llama_cpp

_CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GENAI, _LLAMA = "onnxruntime-genai, in process", "llama.cpp, q4_0"
_SHORT, _ANSWER, _PROMPT = 16, 128, 128  # tokens
_CONTEXTS, _STEPS = (200, 2000), 32
_LEAST_AGREEMENT = 0.5  # below this a contender is broken, not just rounded differently


def generation(bench: Bench) -> Iterator[str]:
    """SmolLM2-135M in int4, generating"""
    with ExitStack() as stack:
        race = _Race(bench, _started(bench, stack))
        crowd, prompts = race.rates(clients=8), race.run(1, _PROMPT, 1)
        weights = _product_bytes(bench.decoder / "model.onnx")
        # A shared machine's bandwidth drifts, so it is read on both sides of the rate.
        before, alone = _bandwidth(weights, bench.threads), race.rates(clients=1)
        bandwidth = mean([before, _bandwidth(weights, bench.threads)])
        steps = [race.run(1, context - _STEPS // 2, _STEPS + 1) for context in _CONTEXTS]

    waits = {label: median(each.first for (each,) in found) for label, found in prompts.items()}
    rows = [
        (
            label,
            *(
                f"{rates[label]:.0f} ({rates[label] / rates[_GENAI]:.2f}x)"
                for rates in (alone, crowd)
            ),
            f"{waits[label] * 1e3:.0f} ({waits[_GENAI] / waits[label]:.2f}x)",
            *(f"{median(x.last - x.first for (x,) in s[label]) / _STEPS * 1e3:.1f}" for s in steps),
            f"{_agreement(label, prompts):.0%}",
        )
        for label in prompts
    ]
    columns = ["", "1 client, tokens/s", "8 clients, tokens/s", f"a prompt of {_PROMPT}, ms"]
    columns += [f"a token at {context:,}, ms" for context in _CONTEXTS]
    yield from table([*columns, "same next token as genai"], rows)
    yield (
        f"Each token reads {weights / 1e6:.0f} MB of weights, and a loop that only reads as much"
        f" reaches {bandwidth / 1e9:.1f} GB/s. One client of Fuseline has"
        f" {alone[OURS] * weights / bandwidth:.0%} of that."
    )


def _started(bench: Bench, stack: ExitStack) -> dict[str, Generate]:
    python, script = str(bench.peers / "bin/python"), Path(__file__).with_name("library.py")
    library = contender("genai", bench.decoder, bench.threads, python, script=script)
    peer = llama_cpp(bench.llama_cpp, bench.gguf(_CHECKPOINT, "q4_0"), bench.threads, 8, 2048)
    return {
        OURS: served(stack.enter_context(fuseline(bench)).port),
        _GENAI: in_process(stack.enter_context(library)),
        _LLAMA: served(stack.enter_context(peer).port),
    }


class _Race:
    def __init__(self, bench: Bench, contenders: Mapping[str, Generate]) -> None:
        self._bench, self._contenders, self._prose = bench, contenders, Prose(bench.decoder)
        for generate in contenders.values():
            generate([self._prose.prompt(n, _SHORT + 1) for n in range(8)], _SHORT)

    def run(self, clients: int, length: int, tokens: int) -> dict[str, list[list[Answer]]]:
        """All contenders get the same prompts, in the same order."""
        found: dict[str, list[list[Answer]]] = {label: [] for label in self._contenders}
        numbers = {label: itertools.count(clients * 100) for label in found}
        for label in self._bench.turns(list(found)):
            end = time.perf_counter() + self._bench.seconds
            while time.perf_counter() < end:
                prompts = [self._prose.prompt(next(numbers[label]), length) for _ in range(clients)]
                found[label].append(self._contenders[label](prompts, tokens))
        return found

    def rates(self, clients: int) -> dict[str, float]:
        """Tokens a second, from the median time of whole requests."""
        return {
            label: clients * _ANSWER / median(max(x.last for x in batch) for batch in batches)
            for label, batches in self.run(clients, _SHORT, _ANSWER).items()
        }


def _agreement(label: str, found: Mapping[str, list[list[Answer]]]) -> float:
    pairs = zip(found[label], found[_GENAI], strict=False)
    if (share := mean(a.text == b.text for (a,), (b,) in pairs)) < _LEAST_AGREEMENT:
        raise SystemExit(f"{label} chose genai's next token for only {share:.0%} of the prompts")
    return share


def _product_bytes(path: Path) -> int:
    graph = onnx.load(path, load_external_data=False).graph
    read = {name for node in graph.node if "MatMul" in node.op_type for name in node.input}
    return sum(
        math.prod(weight.dims) * onnx.helper.tensor_dtype_to_np_dtype(weight.data_type).itemsize
        for weight in graph.initializer
        if weight.name in read
    )


def _bandwidth(size: int, threads: int) -> float:
    """Bytes a second, in the median of many passes over that many."""
    parts, times = [np.ones(size // threads // 4, np.int32) for _ in range(threads)], []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(200):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            times.append(time.perf_counter() - start)
    return size / median(times)
