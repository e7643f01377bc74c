"""`make demo`: embed texts with OpenAI's client, upload a model, and race stock ONNX Runtime."""

import os
import shlex
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np
import onnx
from openai import OpenAI

from examples.checkpoint import REPOSITORY, download_minilm
from examples.local_service import local_service
from examples.small_transformer import VOCABULARY, small_transformer

SOURCE = f"minilm=hf://{REPOSITORY}?pooling=mean&precision=int8"
QUESTION = "Where does the cat sleep?"
PASSAGES = ("Interest rates rose again this quarter.", "The kitten naps on the couch.")
LENGTHS = (128, 97, 64, 33)
ROUNDS = 21
# Idle ONNX Runtime threads spin for a while, and would slow whichever side runs next.
PAUSE_SECONDS = 0.1


def find_model(folder: Path) -> tuple[Path, bool]:
    """And whether it came from the hub."""
    print(f"Fetching onnx/model.onnx of {REPOSITORY} (90 MB) ...")
    try:
        return download_minilm(), True
    except OSError as error:
        print(f"It can't be downloaded ({type(error).__name__}): there seems to be no network.")
        print("Using a small generated transformer with random weights instead.")
        onnx.save(small_transformer(), path := folder / "small-transformer.onnx")
        return path, False


def search(address: httpx.URL) -> None:
    print(f"OpenAI's client: which passage answers {QUESTION!r}")
    http = httpx.Client(trust_env=False)  # no proxy stands before loopback
    client = OpenAI(base_url=str(address.join("/v1")), api_key="none", http_client=http)
    answer = client.embeddings.create(model="minilm", input=[QUESTION, *PASSAGES])
    question, *passages = (np.array(item.embedding) for item in answer.data)
    for text, vector in zip(PASSAGES, passages, strict=True):
        print(f"  cosine similarity {question @ vector:5.2f}: {text}")


def padded_batch(names: list[str]) -> dict[str, np.ndarray]:
    mask = (np.arange(max(LENGTHS)) < np.array(LENGTHS)[:, None]).astype(np.int64)
    tokens = np.random.default_rng(0).integers(1000, VOCABULARY, mask.shape) * mask
    batch = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
    return {name: batch[name] for name in names}


def checked(response: httpx.Response) -> dict:
    if response.is_error:
        sys.exit(f"{response.request.url.path} answered {response.status_code}: {response.text}")
    return response.json()


def upload(client: httpx.Client, path: Path) -> dict:
    print("POST /models: planning, verifying and tuning ...")
    start = time.perf_counter()
    with path.open("rb") as file:
        model = checked(client.post("/models", files={"model": file}))
    print(
        "  {name} serves on {device} after {seconds:.0f} s\n"
        "  {recognized} partitions recognized: {applied} applied, {inherited} inherited,"
        " {fallback} fallback ({unexpected_fallback} unexpected)".format(
            **model, **model["counts"], seconds=time.perf_counter() - start
        )
    )
    return model


def compare(client: httpx.Client, model: dict, path: Path) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    on_gpu = model["device"] != "cpu"
    if on_gpu:
        onnxruntime.preload_dlls()
    provider = "CUDAExecutionProvider" if on_gpu else "CPUExecutionProvider"
    stock = onnxruntime.InferenceSession(path, providers=[provider])
    batch = padded_batch([port["name"] for port in model["inputs"]])
    body = {"model": model["name"], "inputs": {name: x.tolist() for name, x in batch.items()}}

    print(f"POST /infer: a padded batch of {len(LENGTHS)} x {max(LENGTHS)} tokens ...")
    timings = []
    for _ in range(ROUNDS):
        time.sleep(PAUSE_SECONDS)
        start = time.perf_counter()
        expected = stock.run(None, batch)[0]
        stock_ms = (time.perf_counter() - start) * 1000
        time.sleep(PAUSE_SECONDS)
        response = client.post("/infer", json=body)
        answer = checked(response)
        trip_ms = response.elapsed.total_seconds() * 1000
        timings.append((stock_ms, answer["timing"]["compute_ms"], trip_ms))
    stock_ms, compute_ms, trip_ms = map(statistics.median, zip(*timings, strict=True))

    output = answer["outputs"][model["outputs"][0]["name"]]
    actual = np.reshape(output["data"], output["shape"])
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    print(f"  error against stock ONNX Runtime: {error:.1e} (relative L2)")
    print(f"  stock ONNX Runtime: {stock_ms:.1f} ms on its {stock.get_providers()[0]}")
    print(f"  Fuseline: {compute_ms:.1f} ms, and {trip_ms:.1f} ms with HTTP and JSON")
    print(f"  speed-up of the model: {stock_ms / compute_ms:.2f} (medians of {ROUNDS} runs each)")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="fuseline-demo-") as scratch:
        path, from_hub = find_model(Path(scratch))
        flags = ["--model", SOURCE] if from_hub else []
        print(shlex.join(["fuseline", "serve", *flags]))
        with local_service(Path(scratch), *flags) as service:
            print(f"The service is running at {service.client.base_url}")
            if from_hub:
                search(service.client.base_url)
            compare(service.client, upload(service.client, path), path)


if __name__ == "__main__":
    main()
