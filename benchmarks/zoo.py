"""Plans every model of the zoo at its published size, with tuning off, and prints what fused."""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

from fuseline_kernels.targets import select
from fuseline_planner.contract.options import Options
from fuseline_planner.pipeline.build import build


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="default: all of build/zoo")
    parser.add_argument("--target", default="cpu")
    arguments = parser.parse_args()
    fallbacks = 0
    for path in arguments.models or sorted(Path("build/zoo").glob("*.onnx")):
        backend, started = select(arguments.target), time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            options = Options(tuning="off")
            plan = build(path, Path(folder), backend=backend, options=options, threads=0).plan
        seconds, check = time.perf_counter() - started, plan.verification
        applied = Counter(part.engine for part in plan.partitions if part.state == "applied")
        error = "none" if check.relative_error is None else f"{check.relative_error:.1e}"
        print(
            f"{path.stem}: {plan.counts.source_operations} nodes, {seconds:.1f} s, "
            f"{plan.counts.inherited} inherited, {plan.counts.fallback} fallbacks, "
            f"verified: {check.scope}, error: {error}\n    {dict(sorted(applied.items()))}",
            flush=True,
        )
        fallbacks += plan.counts.fallback
    raise SystemExit(fallbacks > 0)


if __name__ == "__main__":
    main()
