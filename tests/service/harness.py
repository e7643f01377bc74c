"""A real service on loopback, small models for it, and stock ONNX Runtime to judge its answers."""

import json
import socket
import time
from contextlib import contextmanager, suppress
from http.client import HTTPResponse
from pathlib import Path

import httpx
import numpy as np
import onnx
import onnxruntime
import psutil
from prometheus_client.parser import text_string_to_metric_families

from examples.local_service import local_service
from examples.small_transformer import small_transformer

ROOT = Path(__file__).parents[2]
UNTUNED = {"tuning": "off"}


class Service:
    def __init__(self, running, folder):
        self.http, self.process, self.log = running
        self.data = folder / "data"

    def upload(self, name, model, *, options=UNTUNED, data=(), samples=(), **query):
        parts = [("data", part) for part in dict(data).items()]
        parts += [("sample", ("sample", sample)) for sample in samples]
        parts.append(("model", ("model.onnx", model)))
        fields = {"name": name, "options": json.dumps(options)}
        return self.http.post("/models", files=parts, data=fields, params=query)

    def serve(self, name, model, **arguments):
        return expect(self.upload(name, model, **arguments), 201)

    def infer(self, name, inputs, **fields):
        inputs = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in inputs.items()}
        body = json.dumps({"model": name, "inputs": inputs, **fields})
        return self.http.post("/infer", content=body)

    def answer(self, name, inputs, **fields):
        """The first output, as an array."""
        output, *_ = expect(self.infer(name, inputs, **fields), 200)["outputs"].values()
        return np.reshape(output["data"], output["shape"])

    @contextmanager
    def half_done(self, path, body, length):
        """A POST that says it has `length` bytes, from a client that leaves as the block ends."""
        with self.connect() as connection:
            head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {length}\r\n\r\n"
            connection.sendall(head.encode() + body)
            yield connection

    def connect(self):
        return socket.create_connection((self.http.base_url.host, self.http.base_url.port), 90)

    def unanswered(self, name, inputs):
        body = json.dumps({"model": name, "inputs": inputs}).encode()
        return self.half_done("/infer", body, len(body))

    def get(self, path, **query):
        return expect(self.http.get(path, params=query), 200)

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def children(self):
        return set(psutil.Process(self.process.pid).children(recursive=True))

    def stored(self):
        """What the store holds, caches aside."""
        files = [*self.data.glob("store/blobs/*"), *self.data.glob("store/models/*")]
        return {path.name: path.read_bytes() for path in files}


@contextmanager
def running(folder, *flags, **arguments):
    with local_service(folder, "--device", "cpu", "--threads", "1", *flags, **arguments) as service:
        yield Service(service, folder)


def response_on(connection):
    response = HTTPResponse(connection)
    response.begin()
    return httpx.Response(response.status, headers=response.getheaders(), content=response.read())


def expect(response, status):
    assert response.status_code == status, response.text
    return response.json() if response.content else None


def refused(response, status, code, *words):
    body = expect(response, status)
    if isinstance(error := body["error"], dict):  # OpenAI's form
        assert response.url.path.startswith("/v1/")
        assert (body.keys(), error.keys()) == ({"error"}, {"message", "type", "param", "code"})
        body = {"error": error["message"], "code": error["code"]}
    assert body.keys() == {"error", "code"}
    assert body["code"] == code, body
    for word in words:
        assert word in body["error"]


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.02)
    return result


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def suspend(process):
    """Stop a process, but only after its exec: a child stopped before that blocks its parent."""
    eventually(lambda: process.cmdline() != process.parent().cmdline())
    process.suspend()


@contextmanager
def paused(process):
    suspend(process)
    try:
        eventually(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def parse(graph):
    header = '<ir_version: 10, opset_import: ["": 20, "ai.onnx.ml": 3]>'
    return onnx.parser.parse_model(header + graph).SerializeToString()


def adder(amount):
    return parse(f"g (int64[n] x) => (int64[n] y) <int64 c = {{{amount}}}> {{ y = Add(x, c) }}")


# Counts to `steps`, which takes as long as a test likes.
COUNTER = parse("""
    g (int64 steps) => (float total) <float zero = {0}, float one = {1}, bool go = {1}> {
        total = Loop(steps, go, zero) <body = step (int64 i, bool more, float sum)
            => (bool again, float next) { again = Identity(more)  next = Add(sum, one) }>
    }
""")
FOR_EVER = {"steps": 2**62}
SHORT_COUNT = json.dumps({"steps": 3})


def tokens(lengths, names=("input_ids", "attention_mask")):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(len(lengths)).integers(1, 60, mask.shape) * mask
    batch = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
    return {name: batch[name] for name in names}


def error_against_source(actual, model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    expected = session.run(None, inputs)[0]
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def encoder(seed=0):
    return small_transformer(layers=1, width=64, seed=seed).SerializeToString()
