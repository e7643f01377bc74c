"""A closed-loop gRPC client. Like the HTTP one, it encodes and decodes off the clock."""

import itertools
import time
from collections.abc import Callable, Sequence

import grpc
import numpy as np

from benchmarks.serving.load import DATATYPES, Feeds, Tally, Target
from fuseline_service.protocol.messages import message_class

_METHOD = "/inference.GRPCInferenceService/ModelInfer"


class GrpcTarget(Target):
    """It has one client."""

    def __init__(
        self,
        port: int,
        model: str,
        requests: Sequence[Feeds],
        check: Callable[[int, np.ndarray], None],
    ) -> None:
        super().__init__(port, model, requests, check)
        channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
        self._call = channel.unary_unary(_METHOD)

    def drive(self, tally: Tally, clients: int, seconds: float, at_least: int = 1) -> None:
        assert clients == 1
        answers, start = {}, time.perf_counter()
        for sent in itertools.count():
            if (now := time.perf_counter()) - start >= seconds and sent >= at_least:
                break
            index = next(self._order)
            answers[index] = self._call(self._requests[index])
            tally.latencies.append(time.perf_counter() - now)
        for index, answer in answers.items():
            response = message_class("inference.ModelInferResponse").FromString(answer)
            values = np.frombuffer(response.raw_output_contents[0], np.float32)
            self._check(index, values.reshape(response.outputs[0].shape))

    @staticmethod
    def encode(model: str, feeds: Feeds) -> bytes:
        request = message_class("inference.ModelInferRequest")(model_name=model)
        for name, x in feeds.items():
            request.inputs.add(name=name, datatype=DATATYPES[x.dtype.name], shape=x.shape)
            request.raw_input_contents.append(x.tobytes())
        return request.SerializeToString()
