"""Puts the service together, and runs it until it is told to stop."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import uvicorn
import uvloop
from starlette.types import ASGIApp

from fuseline_service import quota, tracing
from fuseline_service.api.budget import ByteBudget
from fuseline_service.api.keys import choose_keys
from fuseline_service.api.v2.loading import Loader
from fuseline_service.building.builder import Builder
from fuseline_service.building.device import choose_devices
from fuseline_service.errors import ServiceError
from fuseline_service.http.app import create_app
from fuseline_service.http.connection import Connection
from fuseline_service.logs import start_log
from fuseline_service.metrics import Metrics
from fuseline_service.models.deployment import Machine
from fuseline_service.models.lifecycle import Lifecycle
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.models.repository import Repository
from fuseline_service.models.startup import LocalUpload, StartupModel, serve_from_the_start
from fuseline_service.settings import Settings
from fuseline_service.store.data_dir import DataDir

if TYPE_CHECKING:
    from fuseline_service.grpc.server import GrpcServer

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 25  # under the 30 s after which Kubernetes kills a pod
_REFUSAL_SECONDS = 2  # for the requests that outlast the drain to clean up and send their 503
_KEEP_ALIVE_SECONDS = 75  # over the 60 s for which most proxies reuse a connection

Locate = Callable[[str], Awaitable[LocalUpload]]


class _HttpServer(uvicorn.Server):
    """It handles the signals, so it also tells the gRPC server when to drain."""

    def __init__(self, app: ASGIApp, grpc: "GrpcServer | None") -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            lifespan="on",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        super().__init__(config)
        self._grpc = grpc

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._grpc:
            self._grpc.stop(_DRAIN_SECONDS)
        await super().shutdown(sockets)


def serve(settings: Settings, models: Sequence[StartupModel], locate: Locate) -> None:
    """`locate` finds the data files of an ONNX file in the model repository."""
    start_log(settings.log_format)
    quota.raise_descriptor_limit()
    # gRPC reads these as it is imported. Our children are new programs, which need none of its
    # work around a fork, and its own log lines would break the log's format.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with tracing.exporting():
        uvloop.run(_serve(settings, models, locate))


async def _serve(settings: Settings, models: Sequence[StartupModel], locate: Locate) -> None:
    registry = ModelRegistry(await _machine(settings))
    registry.awaited = {model.name for model in models}
    folder = settings.model_repository
    repository = Repository(folder, registry, locate) if folder else None
    lifecycle = Lifecycle(registry)
    loader = Loader(registry, lifecycle, repository)
    budget = ByteBudget(settings.max_inflight_bytes)
    listener = _listen(settings.host, settings.port)
    address, port = listener.getsockname()[:2]
    keys = choose_keys(settings, address)
    log.info("keeping models in %s", settings.store or settings.data_dir)

    grpc = None
    # The image sets a gRPC port, which a user may have given to HTTP.
    if settings.grpc_port == port:
        log.warning("gRPC is off, because HTTP has its port; give another --grpc-port")
    elif settings.grpc_port is not None:
        from fuseline_service.grpc.methods import methods
        from fuseline_service.grpc.server import GrpcServer

        grpc = GrpcServer(registry, methods(registry, lifecycle, loader), keys, budget)
        grpc_port = grpc.bind(_in_url(address), settings.grpc_port)
        log.info("serving gRPC on %s:%d", _in_url(settings.host), grpc_port)
    log.info("listening on http://%s:%d", _in_url(settings.host), port)

    @asynccontextmanager
    async def running() -> AsyncIterator[None]:
        await registry.restore()
        lifecycle.resume()
        if grpc:
            await grpc.start()
        yield
        if grpc:
            await grpc.stop(_DRAIN_SECONDS)
        await registry.close()

    server = _HttpServer(create_app(registry, lifecycle, loader, keys, budget, running()), grpc)
    faults: list[Exception] = []

    async def start_models() -> None:
        try:
            await serve_from_the_start(registry, models)
            if repository:
                await repository.load_all()
        except Exception as fault:
            faults.append(fault)
            server.should_exit = True

    registry.in_background(start_models())
    # Once it has drained, uvicorn raises the signal again, which would spoil the exit status.
    signal.signal(signal.SIGTERM, lambda *_: None)
    await server.serve([listener])
    if cancelled := server.server_state.tasks:
        await asyncio.wait(cancelled, timeout=_REFUSAL_SECONDS)
    if faults:
        raise faults[0]


async def _machine(settings: Settings) -> Machine:
    data = DataDir(settings.data_dir, settings.store)
    devices = await choose_devices(settings.device, settings.threads)
    for device in devices:
        log.info("using %s (%s), because %s", device.name, device.hardware, device.reason)
    metrics = Metrics(settings.device, ",".join(device.name for device in devices))
    return Machine(data, devices, settings, Builder(data, devices[0], settings), metrics)


def _in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise ServiceError(
            "invalid_setting",
            f"can't listen on {host}:{port}: {cause}; give another --host or --port",
        ) from None
