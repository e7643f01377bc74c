"""Where a planned model's time goes, by kernel: `python -m benchmarks.cpu.profile minilm`."""

import argparse
import json
import os
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.cpu.race import built
from benchmarks.cpu.rows import MODELS, QUANTISED, Shape, feeds_for
from fuseline_kernels import library_path
from fuseline_planner.contract.options import Options
from fuseline_planner.runtime.sessions import Feeds, ort

RUNS = 12
SHOWN = 8


def profile(model: Path, feeds: Feeds, threads: int) -> dict[str, float]:
    """Milliseconds for each of our kernels and each of ORT's operators; each node at its best."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_profiling, options.profile_file_prefix = True, str(model.with_name("profile"))
    options.register_custom_ops_library(library_path())
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    for _ in range(RUNS):
        session.run(None, feeds)
    laps: dict[tuple[str, str], list[int]] = defaultdict(list)
    for event in json.loads(Path(session.end_profiling()).read_text()):
        if event["cat"] == "Node":
            node, operator = event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]
            kind = node.partition("/")[2] if operator == "CpuProgram" else operator
            laps[kind, node].append(event["dur"])
    totals: dict[str, float] = defaultdict(float)
    for (kind, _), microseconds in laps.items():
        totals[kind] += min(microseconds) / 1e3
    return totals


def line(name: str, shape: Shape, totals: dict[str, float]) -> str:
    longest = sorted(totals, key=totals.__getitem__, reverse=True)[:SHOWN]
    shares = ", ".join(f"{kind} {totals[kind]:.3g}" for kind in longest)
    return f"{name} {'x'.join(map(str, shape))}: {sum(totals.values()):.4g} ms; {shares}"


def main() -> None:
    known = {model.name: model for model in (*MODELS, *QUANTISED)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=known)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--precision", choices=("auto", "int8"), default="auto")
    given = parser.parse_args()
    options = Options(tuning="off", precision=given.precision)
    for model in map(known.__getitem__, given.models):
        with tempfile.TemporaryDirectory() as scratch:
            source = model.locate(Path(scratch))
            planned = built(source, Path(scratch, "built"), given.threads, options) / "model.onnx"
            for shape in model.shapes:
                totals = profile(planned, feeds_for(source, shape), given.threads)
                print(line(model.name, shape, totals), flush=True)


if __name__ == "__main__":
    main()
