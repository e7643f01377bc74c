"""Measurements beside Triton Inference Server. Each starts its servers, and yields Markdown."""

import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import psutil

from benchmarks.cpu.contender import stock
from benchmarks.serving.load import Feeds, Tally, Target
from benchmarks.serving.servers import Server, SetUp, fuseline, set_workers, triton

OURS, PEER = "Fuseline", "Triton, Python back end + ORT"

_TOLERANCE = 1e-4  # relative L2; reordering fp32 sums moves MiniLM by about 1e-6
_SETTLE_SECONDS = 0.2  # for the last contender's threads to stop spinning


@dataclass(frozen=True)
class Bench:
    triton: Path
    minilm: Path
    decoder: Path
    peers: Path
    text_peers: Path
    llama_cpp: Path
    scratch: Path
    threads: int
    rounds: int
    seconds: float  # for each contender, in each round

    def in_turn(self, targets: Mapping[str, Target], clients: int) -> dict[str, Tally]:
        for target in targets.values():
            target.warm(clients)
        tallies = {label: Tally() for label in targets}
        for label in self.turns(list(targets)):
            targets[label].drive(tallies[label], clients, self.seconds)
        return tallies

    def turns(self, labels: list[str]) -> Iterator[str]:
        """The order reverses each round, so that a drift in the machine's speed favours no one."""
        for count in range(self.rounds):
            for label in labels[:: -1 if count % 2 else 1]:
                time.sleep(_SETTLE_SECONDS)
                yield label

    def gguf(self, checkpoint: str, kind: str) -> Path:
        """llama.cpp's file of a checkpoint, with products in that type."""
        path, script = self.scratch / f"{kind}.gguf", Path(__file__).with_name("to_gguf.py")
        command = [self.text_peers / "bin/python", "-P", script, checkpoint, kind, path]
        subprocess.run(command, check=True)
        return path

    def saved(self, graph: str) -> Path:
        """The file of a model that is given as text."""
        header = '<ir_version: 10, opset_import: ["": 20]>'
        onnx.save(onnx.parser.parse_model(header + graph), path := self.scratch / "model.onnx")
        return path

    @contextmanager
    def both(self, graph: str) -> Iterator[tuple[Path, dict[str, Server]]]:
        """That model on both servers, under the name "m"."""
        path = self.saved(graph)
        with (
            fuseline(path, self.threads, {"m": {}}) as ours,
            triton(self.triton, path, self.threads, {"m": SetUp()}) as theirs,
        ):
            yield path, {OURS: ours, PEER: theirs}


def mixed(bench: Bench) -> Iterator[str]:
    """MiniLM, 16 clients, single texts of mixed lengths"""
    # Queries, sentences and a few paragraphs, up to the 256 tokens that MiniLM is used with.
    lengths = np.random.default_rng(0).lognormal(np.log(32), 0.8, 256).round().clip(4, 256)
    requests = [_texts([int(length)], seed) for seed, length in enumerate(lengths)]
    yield (
        f"{len(lengths)} texts, of log-normal lengths: {lengths.min():.0f} to {lengths.max():.0f}"
        f" tokens, median {np.median(lengths):.0f}, mean {lengths.mean():.0f}.\n"
    )
    check = judge(bench.minilm, requests)
    skip = {"padding": "skip"}
    options = {"padding-keep": {}, "padding-skip": skip}
    set_ups = {
        "padded": SetUp("padded"),
        "grouped": SetUp("grouped"),
        "apart": SetUp("apart"),
        "grouped.one-per-core": SetUp("grouped", instances=bench.threads),
        "apart.one-per-core": SetUp("apart", instances=bench.threads),
    }
    with (
        fuseline(bench.minilm, bench.threads, options) as ours,
        fuseline(bench.minilm, 1, {"m": skip}) as narrow,
        triton(bench.triton, bench.minilm, bench.threads, set_ups) as theirs,
    ):
        set_workers(narrow, "m", bench.threads)
        mine = {f"{OURS}, {n}": Target(ours.port, n, requests, check) for n in options}
        mine[f"{OURS}, padding-skip.one-per-core"] = Target(narrow.port, "m", requests, check)
        peers = {f"{PEER}, {n}": Target(theirs.port, n, requests, check) for n in set_ups}
        tallies = bench.in_turn(mine | peers, clients=16)
    best = max(peers, key=lambda label: tallies[label].rate)
    rows = [
        (
            label,
            f"{t.rate:.0f} ({min(t.rates):.0f} to {max(t.rates):.0f})",
            f"{t.rate / tallies[best].rate:.2f}",
            f"{t.ms(50):.0f}",
            f"{t.ms(99):.0f}",
            f"{t.own_cpu_seconds / t.seconds:.1%}",
        )
        for label, t in tallies.items()
    ]
    columns = ("server", "requests/s (rounds)", "x Triton's best", "median, ms")
    yield from table((*columns, "99th percentile, ms", "clients' share of a core"), rows)
    yield (
        "Triton batches ragged requests. Its model then pads them to the longest, pads them in"
        " groups of like length, or runs them apart; one-per-core is a copy of the model for each"
        " thread: Triton's instances, or Fuseline's workers."
    )


def padded(bench: Bench) -> Iterator[str]:
    """MiniLM, padded batches that are 30% tokens"""
    # One text fills the batch's width, and the others are scaled to leave 70% padding.
    spread = np.random.default_rng(0).lognormal(0, 0.5, 31)
    lengths = [256, *(spread / spread.sum() * (0.3 * 32 - 1) * 256).round().astype(int)]
    requests = [feeds := _texts(lengths, seed=0)]
    yield f"32 texts, padded to 256 tokens: {feeds['attention_mask'].mean():.1%} are real.\n"
    check, run = judge(bench.minilm, requests), stock(str(bench.minilm), bench.threads, "")
    options, alone = {"keep": {}, "skip": {"padding": "skip"}}, "stock ORT, with no server"
    with (
        fuseline(bench.minilm, bench.threads, options) as ours,
        triton(bench.triton, bench.minilm, bench.threads, {"m": SetUp()}) as theirs,
    ):
        targets = {f"{OURS}, padding: {n}": Target(ours.port, n, requests, check) for n in options}
        targets[PEER] = Target(theirs.port, "m", requests, check)
        tallies = {label: Tally() for label in (*targets, alone)}
        run(feeds)
        for target in targets.values():
            target.warm(clients=1)
        for label in bench.turns(list(tallies)):
            if label in targets:
                targets[label].drive(tallies[label], 1, bench.seconds)
                continue
            end = time.perf_counter() + bench.seconds
            while (start := time.perf_counter()) < end:
                run(feeds)
                tallies[alone].latencies.append(time.perf_counter() - start)
    rows = [
        (label, f"{t.ms(50):.0f}", f"{t.ms(0):.0f}", f"{tallies[alone].ms(50) / t.ms(50):.2f}")
        for label, t in tallies.items()
    ]
    yield from table(("runner", "median, ms", "best, ms", "x stock ORT, by medians"), rows)


def large(bench: Bench) -> Iterator[str]:
    """A large tensor, there and back"""
    images = np.random.default_rng(0).random((84, 3, 224, 224), np.float32)
    sizes = {f"{x.nbytes / 1e6:.1f} MB": x for x in (images[:21], images[:42], images)}
    graph = "g (float[n, 3, 224, 224] x) => (float[n, 3, 224, 224] y) { y = Neg(x) }"
    with (
        bench.both(graph) as (path, servers),
        # A model that can be batched takes a large request in pieces, so show the other case too.
        fuseline(path, bench.threads, {"m": {"batching": "off"}}) as whole,
    ):
        servers[f"{OURS}, batching: off"], targets = whole, {}
        for size, x in sizes.items():
            check = judge(path, requests := [{"x": x}])
            for label, server in servers.items():
                targets[label + size] = Target(server.port, "m", requests, check)
        # The largest goes first, so that nothing that it leaves behind is in the resting size.
        growth = {label: _growth(s, targets[label + size]) for label, s in servers.items()}
        tallies = bench.in_turn(targets, clients=1)
    rows = [
        (
            label,
            *(f"{tallies[label + size].ms(50) / x.nbytes * 1e6:.2f}" for size, x in sizes.items()),
            f"{growth[label] / images.nbytes:.2f}",
        )
        for label in sorted(servers)
    ]
    yield from table(("server", *(f"ms/MB at {s}" for s in sizes), "memory, x its size"), rows)
    yield (
        "The answer is as large as the request. Memory is the peak growth of all of a server's"
        " processes together, over five requests of the largest size; pages that two of them share"
        " count twice."
    )


def _growth(server: Server, target: Target) -> int:
    family = [root := psutil.Process(server.pid), *root.children(recursive=True)]
    sizes, done = [sum(member.memory_info().rss for member in family)], threading.Event()

    def watch() -> None:
        while not done.wait(0.0005):
            sizes.append(sum(member.memory_info().rss for member in family))

    (watcher := threading.Thread(target=watch)).start()
    try:
        target.drive(Tally(), clients=1, seconds=0, at_least=5)
    finally:
        done.set()
        watcher.join()
    return max(sizes) - sizes[0]


def _texts(lengths: Sequence[int], seed: int) -> dict[str, np.ndarray]:
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(seed).integers(1000, 30000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask}


def judge(path: Path, requests: Sequence[Feeds]) -> Callable[[int, np.ndarray], None]:
    """Compares answers with stock ONNX Runtime's, at real tokens if there is a mask."""
    expected = list(map(stock(str(path), 0, ""), requests))

    def check(index: int, answer: np.ndarray) -> None:
        right, mask = expected[index], requests[index].get("attention_mask")
        real = ... if mask is None else mask.astype(bool)
        if answer.shape != right.shape or not (
            np.square(answer[real] - right[real]).sum()
            <= _TOLERANCE**2 * np.square(right[real]).sum()
        ):
            raise SystemExit(f"the answer to request {index} differs from stock ONNX Runtime's")

    return check


def table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    for cells in (columns, ["---"] * len(columns), *rows):
        yield f"| {' | '.join(map(str, cells))} |"
    yield ""
