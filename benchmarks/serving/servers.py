"""Starting the servers on loopback, each with its models."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import onnx

from examples.local_service import local_service

_TYPES = {onnx.TensorProto.FLOAT: "TYPE_FP32", onnx.TensorProto.INT64: "TYPE_INT64"}
_START_SECONDS = 180


class Server(NamedTuple):
    port: int
    pid: int
    grpc_port: int = 0


class SetUp(NamedTuple):
    """How Triton runs a model. Its dynamic batching is always on, with no delay."""

    # What becomes of a batch's requests: "apart", "padded" to the longest, or "grouped" by length.
    strategy: str = "apart"
    instances: int = 1  # which share the threads


@contextmanager
def fuseline(
    path: Path, threads: int, options: Mapping[str, Mapping[str, str]], **start: Any
) -> Iterator[Server]:
    """Serves the model under each name in `options`. `start` goes to `local_service`."""
    grpc_port = _free_port()
    flags = ("--device", "cpu", "--threads", str(threads), "--grpc-port", str(grpc_port))
    with (
        tempfile.TemporaryDirectory() as folder,
        local_service(Path(folder), *flags, **start) as service,
    ):
        for name, chosen in options.items():
            with ExitStack() as files:
                parts = [("model", files.enter_context(path.open("rb")))]
                if (data := path.with_name(f"{path.name}.data")).exists():
                    parts.append(("data", files.enter_context(data.open("rb"))))
                fields = {"name": name, "options": json.dumps(chosen)}
                response = service.client.post("/models", files=parts, data=fields)
            if not response.is_success:
                raise SystemExit(f"Fuseline refused {name}: {response.text}")
        yield Server(service.client.base_url.port, service.process.pid, grpc_port)


def set_workers(server: Server, model: str, workers: int) -> None:
    url = f"http://127.0.0.1:{server.port}/models/{model}"
    httpx.patch(url, json={"workers": workers}, timeout=600, trust_env=False).raise_for_status()


@contextmanager
def triton(venv: Path, path: Path, threads: int, set_ups: Mapping[str, SetUp]) -> Iterator[Server]:
    """Serves the model under each name in `set_ups`. `venv` has nvidia-pytriton."""
    ask = "import sysconfig as s; print(*map(s.get_config_var, ('py_version_short', 'LIBDIR')))"
    answer = subprocess.check_output([venv / "bin/python", "-c", ask], text=True)
    python, python_libraries = answer.strip().split(maxsplit=1)
    packages = venv.absolute() / f"lib/python{python}/site-packages"
    home = packages / "pytriton/tritonserver"
    environment = os.environ | {
        "PATH": f"{venv.absolute() / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{packages / 'nvidia_pytriton.libs'}:{python_libraries}",
    }
    port, grpc_port = _free_port(), _free_port()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        backend = shutil.copytree(home / "backends/python", folder / "backends/python")
        stub = home / "python_backend_stubs" / python / "triton_python_backend_stub"
        Path(shutil.copy(stub, backend)).chmod(0o755)
        for name, set_up in set_ups.items():
            (version := folder / "models" / name / "1").mkdir(parents=True)
            shutil.copy(Path(__file__).with_name("triton_model.py"), version / "model.py")
            (version.parent / "config.pbtxt").write_text(_config(path, threads, set_up))
        flags = {
            "model-repository": folder / "models",
            "backend-directory": folder / "backends",
            "http-address": "127.0.0.1",
            "http-port": port,
            "grpc-address": "127.0.0.1",
            "grpc-port": grpc_port,
            "exit-timeout-secs": 5,
            **{f"allow-{door}": "false" for door in ("metrics", "sagemaker", "vertex-ai")},
        }
        command = [home / "bin/tritonserver", *(f"--{k}={v}" for k, v in flags.items())]
        with _running(command, environment, port, "/v2/health/ready") as server:
            yield server._replace(grpc_port=grpc_port)


@contextmanager
def bare_grpc() -> Iterator[Server]:
    command = [sys.executable, "-m", "benchmarks.serving.bare_grpc", str(port := _free_port())]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield Server(0, process.pid, port)
        finally:
            process.kill()


@contextmanager
def llama_cpp(
    prefix: Path, path: Path, threads: int, slots: int, context: int, *switches: str
) -> Iterator[Server]:
    """`prefix` has conda-forge's package, or a build from source.

    Each slot holds one request of `context` tokens.
    """
    port = _free_port()
    flags = {"model": path, "host": "127.0.0.1", "port": port, "threads": threads}
    flags |= {"parallel": slots, "threads-http": 20, "ctx-size": slots * context, "cache-ram": 0}
    command = [prefix / "bin/llama-server", *switches, "--offline", "--no-ui", "--log-disable"]
    command += [str(word) for key, value in flags.items() for word in (f"--{key}", value)]
    with _running(command, os.environ, port, "/health") as server:
        yield server


@contextmanager
def _running(
    command: Sequence[str | Path], environment: Mapping[str, str], port: int, ready: str
) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(f"http://127.0.0.1:{port}{ready}"):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{command[0]} did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.1)
            yield Server(port, process.pid)
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _answers(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False


def _config(path: Path, threads: int, set_up: SetUp) -> str:
    graph = onnx.load(path, load_external_data=False).graph
    lines = ['backend: "python"', "max_batch_size: 128", "dynamic_batching {}"]
    lines.append(f"instance_group {{ kind: KIND_CPU count: {set_up.instances} }}")
    for role, ports in (("input", graph.input), ("output", graph.output)):
        for port in ports:
            tensor = port.type.tensor_type
            dims = [axis.dim_value or -1 for axis in tensor.shape.dim[1:]]
            ragged = "allow_ragged_batch: true" if role == "input" and -1 in dims else ""
            fields = f'name: "{port.name}" data_type: {_TYPES[tensor.elem_type]} dims: {dims}'
            lines.append(f"{role} {{ {fields} {ragged} }}")
    share = max(threads // set_up.instances, 1)
    parameters = {"path": path.absolute(), "threads": share, "strategy": set_up.strategy}
    for key, value in parameters.items():
        lines.append(f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}')
    return "\n".join(lines)
