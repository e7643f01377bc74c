"""One runtime with one model loaded, in a process of its own, timing the inputs that it is told to.

It is run by path, also by the peers' Python, which has no Fuseline.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

Run = Callable[[dict[str, Any]], Any]  # gives the first output


def fuseline(built: str, threads: int, family: str) -> Run:
    from fuseline_service.worker.runner import Runner

    def no_source() -> Path:
        raise RuntimeError("the request fell back to the source model")

    runner = Runner(Path(built), no_source, threads=threads)
    return lambda feeds: next(iter(runner.run(feeds).outputs.values()))


def stock(path: str, threads: int, family: str, saturates: bool = True) -> Run:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    if not saturates:
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)[0]


def exact(path: str, threads: int, family: str) -> Run:
    """Stock ORT with the setting that keeps 8-bit products from saturating without VNNI."""
    return stock(path, threads, family, saturates=False)


def tuned(path: str, threads: int, family: str) -> Run:
    from onnxruntime.transformers.optimizer import optimize_model

    with tempfile.TemporaryDirectory() as folder:
        optimised = f"{folder}/model.onnx"
        name, heads, width = family.split(",")
        optimize_model(path, name, int(heads), int(width)).save_model_to_file(optimised)
        return stock(optimised, threads, family)


def openvino(path: str, threads: int, family: str) -> Run:
    import openvino as ov

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    # By default it rounds activations to 8 bits beside narrow weights, which the file does not ask.
    settings["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0
    request = ov.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True, share_outputs=True)[0]


def peak_bytes(pid: int | str = "self") -> int:
    """Unlike ru_maxrss, this does not start from the parent's size."""
    status = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def main() -> None:
    kind, path, threads, family = sys.argv[1:]
    replies, sys.stdout = sys.stdout, sys.stderr
    loaders = {load.__name__: load for load in (fuseline, stock, exact, tuned, openvino)}
    run = loaders[kind](path, int(threads), family)
    print("{}", file=replies, flush=True)
    for line in sys.stdin:
        order = json.loads(line)
        feeds, times = dict(np.load(order["feeds"])), []
        if "save" in order:
            np.save(order["save"], run(feeds))
        while sum(times) < order.get("seconds", 0):
            started = time.perf_counter()
            run(feeds)
            times.append(time.perf_counter() - started)
        print(json.dumps({"times": times, "peak_bytes": peak_bytes()}), file=replies, flush=True)


if __name__ == "__main__":
    main()
