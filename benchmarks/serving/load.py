"""Closed-loop clients on plain sockets. They share the servers' cores, so they do very little.

Requests are encoded before the clock starts, and answers are decoded after it stops.
"""

import itertools
import json
import re
import select
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

Feeds = Mapping[str, np.ndarray]

DATATYPES = {"float32": "FP32", "int64": "INT64"}
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_HEADER_LENGTH = re.compile(rb"inference-header-content-length: *(\d+)", re.IGNORECASE)
_PATIENCE_SECONDS = 120


@dataclass
class Tally:
    latencies: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)  # requests a second, in each round
    seconds: float = 0
    own_cpu_seconds: float = 0

    def ms(self, percentile: float) -> float:
        return float(np.percentile(self.latencies, percentile)) * 1000

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds


class Target:
    """One model on one server, with the requests for it and the judge of its answers.

    It speaks the Open Inference Protocol. A subclass may `encode` and `decode` another.
    """

    def __init__(
        self,
        port: int,
        model: str,
        requests: Sequence[Feeds],
        check: Callable[[int, np.ndarray], None],
    ) -> None:
        self._port, self._check = port, check
        self._requests = [self.encode(model, feeds) for feeds in requests]
        self._order = itertools.cycle(range(len(requests)))

    def warm(self, clients: int) -> None:
        """Send each request once. This also leaves all targets at the same place in the list."""
        self.drive(Tally(), clients, seconds=0, at_least=len(self._requests))

    def drive(self, tally: Tally, clients: int, seconds: float, at_least: int = 1) -> None:
        """Each client sends its next request as soon as it has an answer."""
        answers: dict[int, tuple[bytes, memoryview]] = {}  # the last one to each request
        connections = [_Connection(self._port) for _ in range(clients)]
        busy = {each.socket: each for each in connections}
        cpu, start, sent = time.process_time(), time.perf_counter(), 0

        def send_next(connection: _Connection) -> None:
            nonlocal sent
            if sent >= at_least and time.perf_counter() - start >= seconds:
                busy.pop(connection.socket).socket.close()
            else:
                sent, index = sent + 1, next(self._order)
                connection.send(index, self._requests[index])

        for connection in connections:
            send_next(connection)
        while busy:
            if not (readable := select.select(busy, [], [], _PATIENCE_SECONDS)[0]):
                raise SystemExit(f"there was no answer in {_PATIENCE_SECONDS} s")
            for connection in map(busy.__getitem__, readable):
                if connection.receive():
                    tally.latencies.append(time.perf_counter() - connection.sent_at)
                    answers[connection.index] = connection.head, connection.body
                    if b"connection: close" in connection.head.lower():
                        busy.pop(connection.socket).socket.close()
                        connection = _Connection(self._port)
                        busy[connection.socket] = connection
                    send_next(connection)
        took = time.perf_counter() - start
        tally.rates.append(sent / took)
        tally.seconds += took
        tally.own_cpu_seconds += time.process_time() - cpu
        for index, answer in answers.items():
            self._check(index, self.decode(*answer))

    @staticmethod
    def encode(model: str, feeds: Feeds) -> bytes:
        inputs = [
            {"name": name, "shape": x.shape, "datatype": DATATYPES[x.dtype.name]}
            | {"parameters": {"binary_data_size": x.nbytes}}
            for name, x in feeds.items()
        ]
        header = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}})
        raw = b"".join(x.tobytes() for x in feeds.values())
        return (
            f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: 127.0.0.1\r\n"
            f"Inference-Header-Content-Length: {len(header)}\r\n"
            f"Content-Length: {len(header) + len(raw)}\r\n\r\n{header}"
        ).encode() + raw

    @staticmethod
    def decode(head: bytes, body: memoryview) -> np.ndarray:
        end = int(_HEADER_LENGTH.search(head)[1])
        (output,) = json.loads(bytes(body[:end]))["outputs"]
        return np.frombuffer(body, np.float32, offset=end).reshape(output["shape"])


class _Connection:
    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, index: int, request: bytes) -> None:
        self.index, self.head, self._filled = index, b"", None
        self.sent_at = time.perf_counter()
        self.socket.sendall(request)

    def receive(self) -> bool:
        """Whether the answer is whole now."""
        if self._filled is None:
            self.head += (got := self.socket.recv(4096))
            if b"\r\n\r\n" in self.head:
                self.head, _, start = self.head.partition(b"\r\n\r\n")
                self.body = np.empty(int(_LENGTH.search(self.head)[1]), np.uint8).data
                self.body[: len(start)], self._filled = start, len(start)
        else:
            self._filled += (got := self.socket.recv_into(self.body[self._filled :]))
        if not got:
            raise SystemExit("the server closed a connection")
        if self._filled is None or self._filled < len(self.body):
            # A server that has Nagle's algorithm on would wait 40 ms to send the rest.
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            return False
        if not self.head.startswith(b"HTTP/1.1 200"):
            raise SystemExit(f"a request failed: {bytes(self.body).decode()}")
        return True
