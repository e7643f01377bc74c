"""tritonclient's stock gRPC client and its stubs, pointed at a service."""

import re
from contextlib import contextmanager

import grpc
import pytest
from tritonclient.grpc import InferenceServerClient, InferInput, service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

GRPC = ("--grpc-port", "0")
NO_PROXY = [("grpc.enable_http_proxy", 0)]
_OPTIONS = [*NO_PROXY, ("grpc.max_receive_message_length", -1)]


def address(service):
    return re.search(r"serving gRPC on ([\d.]+:\d+)", service.log.read_text())[1]


def connect(service):
    return InferenceServerClient(address(service), channel_args=_OPTIONS)


def channel_to(service):
    return grpc.insecure_channel(address(service), _OPTIONS)


@contextmanager
def stub_for(service):
    with channel_to(service) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def tensor(name, array, *, datatype=None):
    given = InferInput(name, array.shape, datatype or np_to_triton_dtype(array.dtype))
    return given.set_data_from_numpy(array)


def raw_request(model, name, array, **fields):
    given = {"name": name, "datatype": np_to_triton_dtype(array.dtype), "shape": array.shape}
    return service_pb2.ModelInferRequest(
        model_name=model, inputs=[given], raw_input_contents=[array.tobytes()], **fields
    )


@contextmanager
def failing(status, *words):
    with pytest.raises((InferenceServerException, grpc.RpcError)) as raised:
        yield
    error = raised.value
    from_a_stub = isinstance(error, grpc.RpcError)
    code, text = (
        (error.code(), error.details()) if from_a_stub else (error.status(), error.message())
    )
    assert str(code) == f"StatusCode.{status}", text
    for word in words:
        assert word in text
