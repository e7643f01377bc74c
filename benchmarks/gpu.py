"""Checks and times the CUDA back end on a card, within a time budget, and writes a JSON report.

It runs from a source tree as `python benchmarks/gpu.py`, with or without Fuseline installed.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def build_library_if_missing() -> None:
    from fuseline_kernels import library_path

    try:
        library_path()
    except FileNotFoundError as missing:
        print("Building the native library.", flush=True)
        folder, python = ROOT / "build" / "native", f"-DPython_EXECUTABLE={sys.executable}"
        try:
            for arguments in (
                ["-S", ROOT / "kernels" / "native", "-B", folder, python],
                ["--build", folder, "-j", str(len(os.sched_getaffinity(0)))],
            ):
                subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"error: CMake failed ({error}). {missing}")


def passed_before(path: Path, card: str) -> dict[str, dict[str, Any]]:
    """The results of the jobs that passed in an earlier report, by phase."""
    try:
        earlier = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        sys.exit(f"error: there is no report to resume ({error})")
    if earlier.get("card") != card:
        sys.exit(f"error: {path} is a report of another card, {earlier.get('card')}")
    return {
        phase: {name: one for name, one in earlier[phase].items() if one["status"] == "passed"}
        for phase in earlier["phases"]
    }


def run(given: argparse.Namespace, started: float) -> dict[str, Any]:
    from benchmarks.card import jobs
    from benchmarks.card.agenda import agenda
    from benchmarks.card.machine import examine
    from fuseline_kernels.support import Unavailable

    try:
        machine = examine(given.device)
    except Unavailable as obstacle:
        sys.exit(f"error: {obstacle}")
    report: dict[str, Any] = machine.summary()
    print(*filter(None, [f"{machine.card}, {machine.target}", report["note"]]), sep="\n")
    phases = [phase.only(given.only.search) for phase in agenda(machine)]
    if not any(phase.jobs for phase in phases):
        sys.exit(f"error: no job's name matches {given.only.pattern!r}")
    passed = passed_before(given.report, machine.card) if given.resume else {}
    report["phases"] = [phase.name for phase in phases]
    for phase in phases:
        kept = passed.get(phase.name, {})
        report[phase.name] = {name: {"status": "out_of_time"} for name in phase.jobs} | kept
    done = {name for results in passed.values() for name in results}
    phases = [phase.only(lambda name: name not in done) for phase in phases]

    def save() -> None:
        """After each job, since whoever lends a card may end the command."""
        results = (result for phase in phases for result in report[phase.name].values())
        report["counts"] = dict(Counter(result["status"] for result in results))
        report["seconds"] = round(time.monotonic() - started)
        given.report.write_text(json.dumps(report, indent=1))

    given.report.parent.mkdir(parents=True, exist_ok=True)
    save()
    for index, phase in enumerate(phases):
        if not phase.jobs:
            continue
        # What one phase leaves of its share goes to the later ones.
        shares = sum(later.share for later in phases[index:] if later.jobs)
        seconds = (started + given.seconds - time.monotonic()) * phase.share / shares
        for name, result in jobs.run(phase, seconds, longest=max(given.seconds / 4, seconds / 2)):
            report[phase.name][name] = result
            save()
            if result["status"] == "failed" or (phase.alone and result["status"] == "passed"):
                shown = {key: value for key, value in result.items() if key != "configurations"}
                print(name, json.dumps(shown), flush=True)
        statuses = Counter(result["status"] for result in report[phase.name].values())
        print(f"{phase.name}: {dict(statuses)}", flush=True)
    return report


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=int, default=0, help="the card's number")
    parser.add_argument("--seconds", type=float, default=540, help="the time budget")
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for jobs' names")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu.json")
    parser.add_argument("--resume", action="store_true", help="skip what passed in the report")
    given = parser.parse_args()

    sys.path[:0] = map(str, (ROOT, ROOT / "kernels", ROOT / "planner"))
    build_library_if_missing()
    with tempfile.TemporaryDirectory(prefix="fuseline-gpu-") as scratch:
        os.environ["TMPDIR"] = scratch  # a worker that is killed can't clear up after itself
        os.environ.setdefault("TRITON_CACHE_DIR", scratch)  # the workers share what they compile
        report = run(given, started)
    print(f"Wrote {given.report} after {report['seconds']} s.")
    sys.exit(set(report["counts"]) != {"passed"})


if __name__ == "__main__":
    main()
