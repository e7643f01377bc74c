"""Uploads a model of over 2 GB, checks an answer, and reports the time and the memory it took."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks.cpu.contender import peak_bytes
from benchmarks.footprint import MB, children, upload
from examples.local_service import local_service

WIDTH = 4096
TOLERANCE = 1e-4


def write_model(folder: Path, layers: int, x: np.ndarray) -> np.ndarray:
    """A stack of dense layers, one in memory at a time. Returns NumPy's answer to `x`."""
    steps = (f"p{n} = MatMul(h{n}, w{n})  h{n + 1} = Relu(p{n})" for n in range(layers))
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 18]> stack (float[batch, {WIDTH}] h0)'
        f" => (float[batch, {WIDTH}] h{layers}) {{ {' '.join(steps)} }}"
    )
    rng = np.random.default_rng(0)
    with (folder / "model.onnx.data").open("wb") as data:
        for layer in range(layers):
            # At this scale each layer keeps the size of its input.
            weight = (rng.random((WIDTH, WIDTH), np.float32) - 0.5) * (24 / WIDTH) ** 0.5
            tensor = model.graph.initializer.add(
                name=f"w{layer}",
                dims=weight.shape,
                data_type=onnx.TensorProto.FLOAT,
                data_location=onnx.TensorProto.EXTERNAL,
            )
            tensor.external_data.add(key="location", value="model.onnx.data")
            tensor.external_data.add(key="offset", value=str(data.tell()))
            data.write(weight.data)
            x = np.maximum(x @ weight, 0)
    onnx.save(model, folder / "model.onnx")
    return x


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=34, help="of 67 MB each")
    layers = parser.parse_args().layers
    x = np.random.default_rng(1).standard_normal((2, WIDTH), np.float32)
    with tempfile.TemporaryDirectory() as scratch:
        expected = write_model(folder := Path(scratch), layers, x)
        files = [folder / "model.onnx", folder / "model.onnx.data"]
        with local_service(folder) as service:
            idle = peak_bytes(service.process.pid)
            seconds, build = upload(service, files, "large")
            body = {"model": "large", "inputs": {"h0": x.tolist()}}
            answer = service.client.post("/infer", json=body).raise_for_status().json()
            (worker,) = children(service, "worker_process")
            sizes = {
                "files": sum(path.stat().st_size for path in files),
                "HTTP process, before the upload": idle,
                "HTTP process, at its peak": peak_bytes(service.process.pid),
                "build, at its peak": build,
                "worker, at its peak": peak_bytes(worker.pid),
            }
    actual = np.reshape(answer["outputs"][f"h{layers}"]["data"], expected.shape)
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    for what, size in sizes.items():
        print(f"{what}: {size / MB:,.0f} MB")
    print(f"from the first byte until it serves: {seconds:.0f} s")
    print(f"relative error against NumPy: {error:.1e}")
    if not error < TOLERANCE:
        raise SystemExit(f"the answer is wrong: the tolerance is {TOLERANCE:g}")


if __name__ == "__main__":
    main()
