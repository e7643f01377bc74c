"""Runs the contenders in turn, round after round, so that the machine's moods hit them alike."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from benchmarks.cpu.rows import Model, feeds_for
from fuseline_kernels.targets import select
from fuseline_kernels.tensors import Array
from fuseline_planner.contract.options import Options
from fuseline_planner.pipeline.build import build

OURS, STOCK, CONTROL = "Fuseline", "stock ORT", "stock ORT again"
TUNED, EXACT, OPENVINO = "ORT tuned", "ORT exact", "OpenVINO"
PEERS = (STOCK, TUNED, EXACT, OPENVINO)
TURN_SECONDS = 0.25
REST_SECONDS = 0.06  # an idle pool spins for a while, and would slow the next contender
_SCRIPT = Path(__file__).with_name("contender.py")


class Contender(Protocol):
    def __call__(self, **order: Any) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Row:
    label: str
    maker: str | None
    best_ms: dict[str, float]
    median_ms: dict[str, float]

    def speedup(self, over: str) -> float:
        return self.best_ms[over] / self.best_ms[OURS]

    @property
    def best_peer(self) -> str:
        return min((name for name in PEERS if name in self.best_ms), key=self.best_ms.__getitem__)


@contextmanager
def contender(
    kind: str,
    path: Path,
    threads: int,
    python: str = sys.executable,
    family: str = "",
    script: Path = _SCRIPT,
) -> Iterator[Contender]:
    command = [python, "-P", str(script), kind, str(path), str(threads), family]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:

        def reply() -> dict[str, Any]:
            assert child.stdout
            if not (line := child.stdout.readline()):
                raise ChildProcessError(f"{kind} could not run {path.name}")
            return dict(json.loads(line))

        def ask(**order: Any) -> dict[str, Any]:
            print(json.dumps(order, default=str), file=child.stdin, flush=True)
            return reply()

        reply()
        yield ask


def built(source: Path, folder: Path, threads: int, options: Options) -> Path:
    """Planned as an upload is, without knowing the shapes that it will be raced on."""
    plan = build(source, folder, backend=select("cpu"), options=options, threads=threads).plan
    for fallback in {part.fallback for part in plan.partitions if part.fallback}:
        print(f"{source.name}: fallback, {fallback.message}", file=sys.stderr)
    return folder


def answer(ask: Contender, feeds: Path) -> Array:
    """The contender's first output."""
    ask(feeds=feeds, save=feeds.with_name("output.npy"))
    return np.asarray(np.load(feeds.with_name("output.npy")))


def take_turns(field: dict[str, Contender], feeds: Path, rounds: int) -> dict[str, list[float]]:
    """The seconds that each run of each contender took."""
    times: dict[str, list[float]] = {name: [] for name in field}
    for _ in range(rounds):
        for name, ask in field.items():
            time.sleep(REST_SECONDS)
            times[name] += ask(feeds=feeds, seconds=TURN_SECONDS)["times"]
    return times


def _check(field: dict[str, Contender], feeds: Path, tolerance: float) -> None:
    """Our wrong answer ends the race. A peer's is reported, and its time still counts."""
    outputs = {name: answer(ask, feeds) for name, ask in field.items()}
    right = outputs.get(EXACT, outputs[STOCK])
    for name, output in outputs.items():
        error = np.linalg.norm(output - right) / np.linalg.norm(right)
        if not error < tolerance:
            print(f"{name} is off by {error:.1e}", file=sys.stderr)
            if name == OURS:
                raise SystemExit(1)


def race(
    model: Model, scratch: Path, threads: int, rounds: int, peers: str | None
) -> Iterator[Row]:
    source = model.locate(scratch)
    entries = {
        OURS: contender("fuseline", built(source, scratch / "built", threads, Options()), threads),
        STOCK: contender("stock", source, threads),
        CONTROL: contender("stock", source, threads),
    }
    if model.maker == "quantisers":
        entries[EXACT] = contender("exact", source, threads)
    if peers:
        entries[OPENVINO] = contender("openvino", source, threads, peers)
    if peers and model.family:
        entries[TUNED] = contender("tuned", source, threads, peers, model.family)
    with ExitStack() as stack:
        field = {}
        for name, entry in entries.items():
            try:
                field[name] = stack.enter_context(entry)
            except ChildProcessError as refusal:
                if name not in (OPENVINO, TUNED):
                    raise
                print(refusal, file=sys.stderr)  # a peer that can't load the file sits it out
        for shape in model.shapes:
            feeds = scratch / "feeds.npz"
            np.savez(feeds, allow_pickle=False, **feeds_for(source, shape))
            _check(field, feeds, model.tolerance)
            times = take_turns(field, feeds, rounds)
            yield Row(
                f"{model.name} {'x'.join(map(str, shape))}",
                model.maker,
                {name: 1e3 * min(laps) for name, laps in times.items()},
                {name: 1e3 * statistics.median(laps) for name, laps in times.items()},
            )
