"""A tiny model's round trip, which measures the server and not the model."""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np

from benchmarks.serving.grpc_load import GrpcTarget, StreamTarget
from benchmarks.serving.load import Tally, Target
from benchmarks.serving.measurements import OURS, PEER, Bench, judge, table
from benchmarks.serving.servers import bare_grpc, fuseline

_GRAPH = "g (float[n, 16] x) => (float[n, 16] y) { y = Add(x, x) }"
_REQUESTS = [{"x": x} for x in np.random.default_rng(0).random((256, 1, 16), np.float32)]


def tiny(bench: Bench) -> Iterator[str]:
    """A tiny model, one client, binary tensors"""
    with ExitStack() as stack:
        path, servers = stack.enter_context(bench.both(_GRAPH))
        tracing = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": stack.enter_context(_span_sink()),
            "no_proxy": "*",
        }
        traced = fuseline(path, bench.threads, {"m": {}}, environment=tracing)
        servers[f"{OURS}, tracing every request"] = stack.enter_context(traced)
        check = judge(path, _REQUESTS)
        http = {label: Target(s.port, "m", _REQUESTS, check) for label, s in servers.items()}
        calls, streams = (
            {label: kind(s.grpc_port, "m", _REQUESTS, check) for label, s in servers.items()}
            for kind in (GrpcTarget, StreamTarget)
        )
        floor = stack.enter_context(bare_grpc()).grpc_port
        calls["grpcio alone, with no model"] = GrpcTarget(floor, "m", _REQUESTS, lambda *_: None)
        for heading, targets in (("HTTP", http), ("gRPC", calls), ("a gRPC stream", streams)):
            yield from _compared(f"over {heading}", bench.in_turn(targets, clients=1), PEER)


def http_servers(bench: Bench) -> Iterator[str]:
    """The same service and tiny model, behind other HTTP servers"""
    path, script = bench.saved(_GRAPH), str(Path(__file__).with_name("other_http_servers.py"))
    starts = {
        (ours := "uvicorn with our connection class"): {},
        "uvicorn as it is": {"command": (sys.executable, "-P", script, "uvicorn")},
        "Granian": {"command": (sys.executable, "-P", script, "granian")},
    }
    check = judge(path, _REQUESTS)
    with ExitStack() as stack:
        targets = {}
        for label, start in starts.items():
            server = stack.enter_context(fuseline(path, bench.threads, {"m": {}}, **start))
            targets[label] = Target(server.port, "m", _REQUESTS, check)
        for heading, clients in (("one client", 1), ("16 clients", 16)):
            yield from _compared(heading, bench.in_turn(targets, clients), ours)


def _compared(heading: str, tallies: Mapping[str, Tally], base: str) -> Iterator[str]:
    rows = [
        (label, f"{t.ms(50):.3f}", f"{t.ms(50) / tallies[base].ms(50):.2f}", f"{t.ms(99):.3f}")
        for label, t in tallies.items()
    ]
    return table((heading, "median, ms", "ratio", "99th percentile, ms"), rows)


@contextmanager
def _span_sink() -> Iterator[str]:
    """An OTLP receiver that keeps nothing."""

    class Sink(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response_only(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Sink) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
