"""Races Fuseline against stock ORT and, given their Python, ORT's optimizer and OpenVINO."""

import argparse
import json
import os
import subprocess
import tempfile
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean

from benchmarks.cpu.race import CONTROL, EXACT, OPENVINO, OURS, STOCK, TUNED, Row, race
from benchmarks.cpu.rows import MODELS, QUANTISED
from fuseline_kernels.targets import select

HERE = Path(__file__).parent


def fma_peak(threads: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        program, source = f"{folder}/fma_peak", HERE / "fma_peak.cpp"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
        return int(subprocess.check_output([program, str(threads)]))


def line(row: Row, contenders: list[str]) -> str:
    times = (
        f"{row.best_ms[name]:.4g} ({row.median_ms[name]:.4g})" if name in row.best_ms else "-"
        for name in contenders
    )
    ratios = (
        row.speedup(STOCK),
        row.speedup(row.best_peer),
        row.best_ms[STOCK] / row.best_ms[CONTROL],
    )
    return f"| {' | '.join([row.label, *times, *(f'{ratio:.2f}' for ratio in ratios)])} |"


def summary(label: str, rows: list[Row]) -> str:
    stock = geometric_mean(row.speedup(STOCK) for row in rows)
    peer = geometric_mean(row.speedup(row.best_peer) for row in rows)
    return f"{label}, {len(rows)} rows: {stock:.2f} x stock ORT, {peer:.2f} x the best peer."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="names from rows.py; by default, all")
    parser.add_argument("--quantised", action="store_true", help="race the quantised files")
    parser.add_argument("--peers", metavar="PYTHON", help="the interpreter that has the peers")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--report", type=Path, default="build/cpu.json")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw; needs --peers")
    parser.add_argument("--processor", default="", help="its name, for the chart's title")
    given = parser.parse_args()
    models = QUANTISED if given.quantised else MODELS
    if unknown := set(given.models) - {model.name for model in models}:
        parser.error(f"no model is called {min(unknown)}")

    target, peak = select("cpu").name, fma_peak(given.threads)
    print(
        f"{target}, {given.threads} threads, FMA peak {peak} GFLOP/s. Best (median) times in ms.\n"
    )
    contenders = [OURS, STOCK, EXACT if given.quantised else TUNED, OPENVINO]
    columns = ["model", *contenders, "x stock", "x best peer", "stock x itself"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    rows = []
    for model in (model for model in models if model.name in given.models or not given.models):
        with tempfile.TemporaryDirectory() as scratch:
            for row in race(model, Path(scratch), given.threads, given.rounds, given.peers):
                print(line(row, contenders), flush=True)
                rows.append(row)
    print()
    makers = dict.fromkeys(row.maker for row in rows if row.maker)
    for maker in makers:
        print(summary(maker, [row for row in rows if row.maker == maker]))
    if len(makers) > 1:
        print(summary("both", [row for row in rows if row.maker]))

    report = {
        "target": target,
        "processor": given.processor,
        "threads": given.threads,
        "fma_peak": peak,
    }
    given.report.parent.mkdir(parents=True, exist_ok=True)
    given.report.write_text(json.dumps(report | {"rows": [*map(asdict, rows)]}, indent=1))
    if given.chart and given.peers:
        subprocess.run(
            [given.peers, "-P", HERE / "chart.py", given.report, given.chart], check=True
        )


if __name__ == "__main__":
    main()
