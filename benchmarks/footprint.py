"""What a model costs besides its run: upload times, and the memory of its build and its worker."""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.cpu.contender import peak_bytes
from benchmarks.cpu.race import contender
from benchmarks.cpu.rows import MODELS, Model, Shape, feeds_for, written
from examples.local_service import LocalService, local_service

MB = 1e6
ATTENTION = """
<ir_version: 9, opset_import: ["" : 18]>
attention (float[batch, 8, seq, 64] x) => (float[batch, 8, seq, 64] out) {
    keys = Transpose<perm = [0, 1, 3, 2]>(x)
    scores = MatMul(x, keys)
    shares = Softmax(scores)
    out = MatMul(shares, x)
}"""
KNOWN = {model.name: model for model in MODELS}
KNOWN["attention"] = Model("attention", written(ATTENTION), ())
SUBJECTS: tuple[tuple[str, Shape], ...] = (
    ("minilm-hub", (8, 128)),
    ("minilm", (8, 128)),
    ("smollm2", (1, 16)),
    ("vit", (1, 3, 224, 224)),
    ("attention", (1, 8, 512, 64)),
    ("attention", (1, 8, 5120, 64)),
)


def children(service: LocalService, module: str) -> list[psutil.Process]:
    found = []
    for child in psutil.Process(service.process.pid).children():
        with suppress(psutil.Error):
            found += [child] if any(module in word for word in child.cmdline()) else []
    return found


def upload(service: LocalService, files: list[Path], name: str) -> tuple[float, int]:
    """The seconds until the model serves, and the build's peak memory."""
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        parts = [
            ("data" if number else "model", stack.enter_context(path.open("rb")))
            for number, path in enumerate(files)
        ]
        started, peak = time.perf_counter(), 0
        answer = pool.submit(service.client.post, "/models", files=parts, data={"name": name})
        while wait([answer], timeout=0.05).not_done:
            for build in children(service, "build_process"):
                with suppress(OSError, StopIteration):  # it has just ended
                    peak = max(peak, peak_bytes(build.pid))
        answer.result().raise_for_status()
        return time.perf_counter() - started, peak


def measure(model: Model, shape: Shape, scratch: Path) -> str:
    source = model.locate(scratch)
    files = [source, *source.parent.glob(f"{source.name}.data")]
    feeds = feeds_for(source, shape)
    with local_service(scratch) as service:
        cold, build = upload(service, files, "first")
        inputs = {name: array.tolist() for name, array in feeds.items()}
        for _ in range(3):
            body = {"model": "first", "inputs": inputs}
            service.client.post("/infer", json=body).raise_for_status()
        (worker,) = children(service, "worker_process")
        ours = peak_bytes(worker.pid)
        again, _ = upload(service, files, "second")
    np.savez(scratch / "feeds.npz", allow_pickle=False, **feeds)
    with contender("stock", source, 0) as ask:
        theirs = [ask(feeds=scratch / "feeds.npz", seconds=1e-9) for _ in range(3)][-1]
    sizes = (sum(path.stat().st_size for path in files), build, ours, theirs["peak_bytes"])
    cells = [f"{model.name} {'x'.join(map(str, shape))}", f"{cold:.1f}", f"{again:.1f}"]
    return f"| {' | '.join([*cells, *(f'{size / MB:.0f}' for size in sizes)])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(dict(SUBJECTS))}")
    names = parser.parse_args().models
    print("| model | upload, s | again, s | files, MB | build, MB | worker, MB | stock ORT, MB |")
    print(f"{'|---' * 7}|")
    for name, shape in SUBJECTS:
        if name in names or not names:
            with tempfile.TemporaryDirectory() as scratch:
                print(measure(KNOWN[name], shape, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
