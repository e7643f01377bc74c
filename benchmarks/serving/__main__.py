"""Races Fuseline against other servers on loopback, in turns, and checks the answers."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.serving.generation.race import generation
from benchmarks.serving.generation.steadiness import steadiness
from benchmarks.serving.measurements import Bench, large, mixed, padded
from benchmarks.serving.round_trips import http_servers, tiny
from benchmarks.serving.text.embeddings import embeddings

MEASUREMENTS = {
    measure.__name__: measure
    for measure in (tiny, http_servers, mixed, padded, large, embeddings, generation, steadiness)
}
_NEEDS = {
    "tiny": ("triton",),
    "http_servers": (),
    "mixed": ("triton", "minilm"),
    "padded": ("triton", "minilm"),
    "large": ("triton",),
    "embeddings": ("text_peers", "llama_cpp"),
    "generation": ("decoder", "peers", "text_peers", "llama_cpp"),
    "steadiness": ("decoder",),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(MEASUREMENTS)}; default: all")
    parser.add_argument("--triton", type=Path, default=".venv-triton", help="its environment")
    parser.add_argument("--minilm", type=Path, default="build/zoo/minilm.dynamo.onnx")
    parser.add_argument("--decoder", type=Path, default="build/zoo/smollm.genai")
    parser.add_argument("--peers", type=Path, default=".venv-peers", help="onnxruntime-genai's")
    parser.add_argument("--text-peers", type=Path, default=".venv-text", help="fastembed's")
    parser.add_argument("--llama-cpp", type=Path, default="build/llama", help="its prefix")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=3, help="of each contender's turn")
    given = parser.parse_args()
    names = given.names or list(MEASUREMENTS)
    if unknown := set(names) - set(MEASUREMENTS):
        parser.error(f"no measurement is called {min(unknown)}")
    if min(given.threads, given.rounds, given.seconds) <= 0:
        parser.error("--threads, --rounds and --seconds must be positive")
    for path in (getattr(given, need) for name in names for need in _NEEDS[name]):
        if not path.exists():
            parser.error(f"there is no {path}; `make bench-serving` makes it")

    print(f"{given.threads} threads; {given.rounds} rounds of {given.seconds:g} s for each.")
    with tempfile.TemporaryDirectory() as scratch:
        paths = (
            given.triton,
            given.minilm,
            given.decoder,
            given.peers,
            given.text_peers,
            given.llama_cpp,
        )
        bench = Bench(*paths, Path(scratch), given.threads, given.rounds, given.seconds)
        for name in names:
            print(f"\n### {MEASUREMENTS[name].__doc__}\n", flush=True)
            for line in MEASUREMENTS[name](bench):
                print(line, flush=True)


if __name__ == "__main__":
    main()
