"""Races `precision: int8` against ORT's `quantize_dynamic`, in speed, accuracy and memory."""

import argparse
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from tokenizers import Tokenizer

from benchmarks.cpu.race import OPENVINO, OURS, Contender, answer, built, contender, take_turns
from benchmarks.cpu.rows import PASSAGES, exported, feeds_for
from benchmarks.prose import paragraphs
from fuseline_kernels.tensors import Array
from fuseline_planner.contract.options import Options

FLOAT, DYNAMIC = "stock ORT, fp32", "stock ORT, quantize_dynamic"
PARAGRAPHS = 32


@dataclass(frozen=True)
class Subject:
    name: str  # in the zoo
    checkpoint: str  # which has its tokenizer
    decoder: bool = False


SUBJECTS = (
    Subject("minilm", "sentence-transformers/all-MiniLM-L6-v2"),
    Subject("e5", "intfloat/e5-small-v2"),
    Subject("bert", "google-bert/bert-base-uncased"),
    Subject("smollm", "HuggingFaceTB/SmolLM2-135M-Instruct", decoder=True),
)


def prose_for(subject: Subject, source: Path) -> Iterator[dict[str, Array]]:
    """Each paragraph is a request of its own, which is the best case for a scale by tensor."""
    settings = Tokenizer.from_pretrained(subject.checkpoint)
    settings.padding = settings.truncation = None
    for encoded in settings.compile().encode_batch(paragraphs(PARAGRAPHS)):
        ids = np.array([encoded.ids], np.int64)
        yield feeds_for(source, ids.shape) | {"input_ids": ids}


def relative_error(found: list[Array], right: list[Array]) -> float:
    a, b = np.concatenate(found), np.concatenate(right)
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))


def least_cosine(found: list[Array], right: list[Array]) -> float:
    """Between the texts' mean-pooled vectors."""
    a, b = (np.array([tokens.mean(0) for tokens in texts]) for texts in (found, right))
    return float(((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min())


def divergence(found: list[Array], right: list[Array]) -> float:
    """The KL divergence of the next token's distribution, as a mean over all positions."""

    def log_softmax(logits: Array) -> Array:
        shifted = logits - logits.max(-1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))

    pairs = ((log_softmax(a), log_softmax(b)) for a, b in zip(found, right, strict=True))
    return float(np.concatenate([(np.exp(b) * (b - a)).sum(-1) for a, b in pairs]).mean())


def accuracy(subject: Subject, field: dict[str, Contender], source: Path, scratch: Path) -> str:
    outputs: dict[str, list[Array]] = {name: [] for name in (FLOAT, OURS, DYNAMIC)}
    for feeds in prose_for(subject, source):
        np.savez(scratch / "feeds.npz", allow_pickle=False, **feeds)
        for name, texts in outputs.items():
            texts.append(answer(field[name], scratch / "feeds.npz")[0])
    right, ours, theirs = outputs.values()
    errors = [relative_error(found, right) for found in (ours, theirs)]
    label, measure = ("KL", divergence) if subject.decoder else ("least cosine", least_cosine)
    return (
        f"| {subject.name} | {errors[0]:.3f} | {errors[1]:.3f} | {errors[0] / errors[1]:.2f} "
        f"| {label} {measure(ours, right):.4f} | {measure(theirs, right):.4f} |"
    )


def product_bytes(source: Path) -> int:
    """The size of the weights that MatMul nodes read, directly or transposed."""
    graph = onnx.load(source).graph
    transposed = {n.output[0]: n.input[0] for n in graph.node if n.op_type == "Transpose"}
    read = {transposed.get(n.input[1], n.input[1]) for n in graph.node if n.op_type == "MatMul"}
    return sum(len(weight.raw_data) for weight in graph.initializer if weight.name in read)


def memory(source: Path, quantised: Path, scratch: Path, threads: int) -> str:
    """What the products' weights take in a worker: their float size, less what the option saves."""
    np.savez(scratch / "feeds.npz", allow_pickle=False, **feeds_for(source, (1, 16)))
    peaks = []
    for folder in (built(source, scratch / "float", threads, Options(tuning="off")), quantised):
        with contender("fuseline", folder, threads) as ask:
            peaks.append(ask(feeds=scratch / "feeds.npz", seconds=1e-9)["peak_bytes"])
    share = 1 - (peaks[0] - peaks[1]) / product_bytes(source)
    return f" {peaks[0] / 1e6:.0f} | {peaks[1] / 1e6:.0f} | {share:.2f} |"


def speed(subject: Subject, field: dict[str, Contender], source: Path, scratch: Path) -> list[str]:
    lines = []
    for shape in PASSAGES:
        np.savez(scratch / "feeds.npz", allow_pickle=False, **feeds_for(source, shape))
        times = take_turns(field, scratch / "feeds.npz", rounds=4)
        best = {name: 1e3 * min(laps) for name, laps in times.items()}
        cells = [f"{best[n]:.4g}" if n in best else "-" for n in (OURS, FLOAT, DYNAMIC, OPENVINO)]
        cells += [f"{best[name] / best[OURS]:.2f}" for name in (FLOAT, DYNAMIC)]
        lines.append(f"| {subject.name} {shape[0]}x{shape[1]} | {' | '.join(cells)} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(s.name for s in SUBJECTS)}")
    parser.add_argument("--peers", metavar="PYTHON", help="the interpreter that has OpenVINO")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    given = parser.parse_args()

    print(f"| model | {OURS} | {FLOAT} | {DYNAMIC} | {OPENVINO}, that file | x fp32 | x dynamic |")
    print(f"{'|---' * 7}|")
    qualities = []
    for subject in (s for s in SUBJECTS if s.name in given.models or not given.models):
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            scratch, threads = Path(folder), given.threads
            source, dynamic = (exported(subject.name, f)(scratch) for f in ("optimum", "int8"))
            ours = built(source, scratch / "built", threads, Options(precision="int8"))
            entries = {
                OURS: contender("fuseline", ours, threads),
                FLOAT: contender("stock", source, threads),
                DYNAMIC: contender("stock", dynamic, threads),
            }
            if given.peers:
                entries[OPENVINO] = contender("openvino", dynamic, threads, given.peers)
            field = {name: stack.enter_context(entry) for name, entry in entries.items()}
            print(*speed(subject, field, source, scratch), sep="\n", flush=True)
            # Their accuracy is taken at its best, with products that don't saturate.
            field[DYNAMIC] = stack.enter_context(contender("exact", dynamic, threads))
            errors = accuracy(subject, field, source, scratch)
            qualities.append(errors + memory(source, ours, scratch, threads))
    columns = ["model", "our error", "quantize_dynamic's", "ours / theirs", "ours", "theirs"]
    columns += ["fp32 worker, MB", "int8 worker, MB", "products, x their fp32 size"]
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", *qualities, sep="\n")


if __name__ == "__main__":
    main()
