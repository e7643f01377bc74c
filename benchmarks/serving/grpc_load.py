"""Closed-loop gRPC clients. Like the HTTP ones, they encode and decode off the clock."""

import itertools
import queue
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
import numpy as np

from benchmarks.serving.load import DATATYPES, Feeds, Tally, Target
from fuseline_service.protocol.messages import message_class

SERVICE = "inference.GRPCInferenceService"


class GrpcTarget(Target):
    """One client, which makes a call for each request."""

    def drive(self, tally: Tally, clients: int, seconds: float, at_least: int = 1) -> None:
        assert clients == 1
        options, answers = [("grpc.enable_http_proxy", 0)], {}
        channel = grpc.insecure_channel(f"127.0.0.1:{self._port}", options)
        with channel, self._caller(channel) as call:
            start = time.perf_counter()
            for sent in itertools.count():
                if (now := time.perf_counter()) - start >= seconds and sent >= at_least:
                    break
                index = next(self._order)
                answers[index] = call(self._requests[index])
                tally.latencies.append(time.perf_counter() - now)
        for index, answer in answers.items():
            response = self._response(answer)
            values = np.frombuffer(response.raw_output_contents[0], np.float32)
            self._check(index, values.reshape(response.outputs[0].shape))

    @contextmanager
    def _caller(self, channel: grpc.Channel) -> Iterator[Callable[[bytes], bytes]]:
        yield channel.unary_unary(f"/{SERVICE}/ModelInfer")

    def _response(self, answer: bytes) -> Any:
        return message_class("inference.ModelInferResponse").FromString(answer)

    @staticmethod
    def encode(model: str, feeds: Feeds) -> bytes:
        request = message_class("inference.ModelInferRequest")(model_name=model)
        for name, x in feeds.items():
            request.inputs.add(name=name, datatype=DATATYPES[x.dtype.name], shape=x.shape)
            request.raw_input_contents.append(x.tobytes())
        return request.SerializeToString()


class StreamTarget(GrpcTarget):
    """One client, which sends its requests down one stream, each after the last one's answer."""

    @contextmanager
    def _caller(self, channel: grpc.Channel) -> Iterator[Callable[[bytes], bytes]]:
        requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        answers = channel.stream_stream(f"/{SERVICE}/ModelStreamInfer")(iter(requests.get, None))

        def call(request: bytes) -> bytes:
            requests.put(request)
            return next(answers)

        yield call
        requests.put(None)
        list(answers)

    def _response(self, answer: bytes) -> Any:
        return message_class("inference.ModelStreamInferResponse").FromString(answer).infer_response
