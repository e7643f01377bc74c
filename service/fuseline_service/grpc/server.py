"""The gRPC server: its methods, and its start and stop."""

import asyncio
from collections.abc import Mapping
from typing import Any

import grpc
from google.protobuf import json_format

from fuseline_service import tracing
from fuseline_service.api.budget import ByteBudget, Share
from fuseline_service.api.keys import Keys
from fuseline_service.api.v2.requests import NO_LOG_SETTINGS, NO_SHARED_MEMORY, NO_TRACE_SETTINGS
from fuseline_service.errors import ServiceError
from fuseline_service.grpc.calls import Access, Context, Handler, guarded, logged, traced
from fuseline_service.grpc.inference import Inference
from fuseline_service.grpc.intake import Intake
from fuseline_service.grpc.methods import Method
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.protocol.messages import POOL, Proto, message_class

_INFERENCE, _HEALTH = "inference.GRPCInferenceService", "grpc.health.v1.Health"
_REFUSED = {
    **{
        f"{kind}SharedMemory{verb}": NO_SHARED_MEMORY
        for kind in ("System", "Cuda")
        for verb in ("Status", "Register", "Unregister")
    },
    "TraceSetting": NO_TRACE_SETTINGS,
    "LogSettings": NO_LOG_SETTINGS,
}


class GrpcServer:
    def __init__(
        self,
        registry: ModelRegistry,
        methods: Mapping[str, tuple[Access, Method]],
        keys: Keys,
        budget: ByteBudget,
    ) -> None:
        self._settings = settings = registry.machine.settings
        self._keys, self._budget = keys, budget
        self._intake = Intake(settings)
        self._inference = Inference(registry, budget, self._intake)
        self._stopped: asyncio.Future[None] | None = None
        self._server = grpc.aio.server(
            options=[
                ("grpc.max_receive_message_length", min(settings.max_request_bytes, 2**31 - 1)),
                ("grpc.so_reuseport", 0),  # or two services would share one port unnoticed
            ]
        )
        for service in (_INFERENCE, _HEALTH):
            handlers: dict[str, tuple[Access, Handler]] = {}
            for described in POOL.FindServiceByName(service).methods:
                if described.name in methods:
                    access, method = methods[described.name]
                    handlers[described.name] = access, self._plain(described, method)
            if service == _INFERENCE:
                handlers["ModelInfer"] = "read", self._inference.unary
                handlers["ModelStreamInfer"] = "read", self._inference.stream
                handlers |= {name: ("read", _refusal(why)) for name, why in _REFUSED.items()}
            wrapped = {name: self._wrapped(service, name, *each) for name, each in handlers.items()}
            generic = grpc.method_handlers_generic_handler(service, wrapped)
            self._server.add_generic_rpc_handlers([generic])

    def bind(self, host: str, port: int) -> int:
        """Returns the port, which is a free one if `port` is 0."""
        try:
            return self._server.add_insecure_port(f"{host}:{port}")
        except RuntimeError:
            message = f"can't listen for gRPC on {host}:{port}; give another --grpc-port"
            raise ServiceError("invalid_setting", message) from None

    async def start(self) -> None:
        await self._server.start()

    def stop(self, drain_seconds: float) -> asyncio.Future[None]:
        """New calls are refused at once. It may be called again, to wait for the same stop."""
        if self._stopped is None:
            self._inference.stop_streams()
            self._stopped = asyncio.ensure_future(self._server.stop(drain_seconds))
        return self._stopped

    def _plain(self, described: Any, method: Method) -> Handler:
        takes = message_class(described.input_type.full_name)
        gives = message_class(described.output_type.full_name)

        async def read(context: Context, share: Share) -> Proto:
            data = await self._intake.read_only_message(context)
            return await self._intake.parse(takes, data, share)

        async def handle(context: Context) -> bytes:
            share = Share(self._budget)
            try:
                fields = await method(await read(context, share), share)
            finally:
                share.release()
            encoded: bytes = json_format.ParseDict(fields, gives()).SerializeToString()
            return encoded

        return handle

    def _wrapped(self, service: str, name: str, access: Access, handler: Handler) -> Any:
        handler = guarded(handler, self._keys, access)
        if access != "probe" and tracing.tracer:
            handler = traced(handler, service, name)
        if access != "probe" and self._settings.log_format == "json":
            handler = logged(handler, name)

        async def call(requests: object, context: Context) -> bytes | None:
            return await handler(context)

        # All methods are registered as client-streaming. Otherwise gRPC would read the message
        # before the key is checked.
        if name == "ModelStreamInfer":
            return grpc.stream_stream_rpc_method_handler(call)
        return grpc.stream_unary_rpc_method_handler(call)


def _refusal(reason: str) -> Handler:
    async def refuse(context: Context) -> None:
        raise ServiceError("unsupported_feature", reason)

    return refuse
