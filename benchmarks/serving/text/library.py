"""An embedder with no server, whose clients are threads. The peers' Python runs it by path."""

import itertools
import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

Embed = Callable[[list[str]], np.ndarray]

_BATCH = 32  # as sentence-transformers has it


def padded(folder: Path, threads: int) -> Embed:
    """The wrapper that people write around stock ONNX Runtime."""
    import onnxruntime as ort
    from tokenizers import Tokenizer

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(folder / "onnx/model.onnx", options, ["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(512)

    def batch(texts: list[str]) -> np.ndarray:
        found = tokenizer.encode_batch(texts)
        ids, mask = (
            np.array([getattr(x, key) for x in found]) for key in ("ids", "attention_mask")
        )
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = np.einsum("bt,btw->bw", mask.astype(np.float32), session.run(None, feeds)[0])
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return lambda texts: np.vstack(
        [batch(texts[first : first + _BATCH]) for first in range(0, len(texts), _BATCH)]
    )


def by_length(folder: Path, threads: int) -> Embed:
    embed = padded(folder, threads)

    def in_order(texts: list[str]) -> np.ndarray:
        order = np.argsort([len(text) for text in texts])
        return embed([texts[place] for place in order])[np.argsort(order)]

    return in_order


def fastembed(folder: Path, threads: int) -> Embed:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model("minilm", PoolingType.MEAN, True, ModelSource("unused"), 384)
    model = TextEmbedding("minilm", threads=threads, specific_model_path=str(folder))
    return lambda texts: np.array(list(model.embed(texts)))


def drive(embed: Embed, order: dict) -> dict:
    """Each client sends the next request as soon as it has an answer."""
    requests, numbers = order["requests"], itertools.count(order["first"])
    latencies, vectors = [], {}
    start, least = time.perf_counter(), order["first"] + order["at_least"]

    def client(_: int) -> None:
        for number in numbers:
            if number >= least and time.perf_counter() - start >= order["seconds"]:
                return
            sent = time.perf_counter()
            vectors[number % len(requests)] = embed(requests[number % len(requests)])
            latencies.append(time.perf_counter() - sent)

    with ThreadPoolExecutor(order["clients"]) as pool:
        list(pool.map(client, range(order["clients"])))
    seconds = time.perf_counter() - start
    answers = [(number, found.tolist()) for number, found in vectors.items()]
    return {"latencies": latencies, "seconds": seconds, "answers": answers}


def main() -> None:
    kind, folder, threads = sys.argv[1:4]
    replies, sys.stdout = sys.stdout, sys.stderr
    loaders = {load.__name__: load for load in (padded, by_length, fastembed)}
    embed = loaders[kind](Path(folder), int(threads))
    print("{}", file=replies, flush=True)
    for line in sys.stdin:
        print(json.dumps(drive(embed, json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main()
