"""A grpcio server that gives one fixed answer: the floor for any service that is built on it.

bare_grpc.py PORT
"""

import sys

import grpc
import uvloop

from benchmarks.serving.grpc_load import SERVICE
from fuseline_service.protocol.messages import message_class

_ANSWER = message_class("inference.ModelInferResponse")(
    outputs=[{"name": "y", "datatype": "FP32", "shape": [1, 16]}], raw_output_contents=[bytes(64)]
).SerializeToString()


async def answer(request: bytes, context: object) -> bytes:
    return _ANSWER


async def serve(port: str) -> None:
    methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(answer)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(SERVICE, methods)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    print("ready", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1]))
