"""Putting the service together, and running it until it is told to stop."""

import asyncio
import logging
import signal
import socket
from collections.abc import Sequence

import uvicorn
import uvloop

from fuseline_service import quota
from fuseline_service.api.keys import choose_keys
from fuseline_service.building.builder import Builder
from fuseline_service.building.device import choose_devices
from fuseline_service.errors import ServiceError
from fuseline_service.http.app import create_app
from fuseline_service.http.connection import Connection
from fuseline_service.logs import start_log
from fuseline_service.metrics import Metrics
from fuseline_service.models.deployment import Machine
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.models.startup import StartupModel, serve_from_the_start
from fuseline_service.settings import Settings
from fuseline_service.store.data_dir import DataDir

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 25  # under the 30 s after which Kubernetes kills a pod
_REFUSAL_SECONDS = 2  # for the requests that outlast the drain to clean up and send their 503
_KEEP_ALIVE_SECONDS = 75  # over the 60 s for which most proxies reuse a connection


def serve(settings: Settings, models: Sequence[StartupModel]) -> None:
    start_log(settings.log_format)
    quota.raise_descriptor_limit()
    uvloop.run(_serve(settings, models))


async def _serve(settings: Settings, models: Sequence[StartupModel]) -> None:
    data = DataDir(settings.data_dir, settings.store)
    devices = await choose_devices(settings.device, settings.threads)
    for device in devices:
        log.info("using %s (%s), because %s", device.name, device.hardware, device.reason)
    machine = Machine(
        data,
        devices,
        settings,
        Builder(data, devices[0], settings),
        Metrics(settings.device, ",".join(device.name for device in devices)),
    )
    listener = _listen(settings.host, settings.port)
    keys = choose_keys(settings, listener.getsockname()[0])
    registry = ModelRegistry(machine)
    registry.awaited = {model.name for model in models}
    config = uvicorn.Config(
        create_app(registry, keys),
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
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    log.info("keeping models in %s", settings.store or settings.data_dir)
    log.info("listening on http://%s:%d", host, listener.getsockname()[1])
    # Once it has drained, uvicorn raises the signal again, which would spoil the exit status.
    signal.signal(signal.SIGTERM, lambda *_: None)
    server = uvicorn.Server(config)
    faults: list[Exception] = []

    async def start_models() -> None:
        try:
            await serve_from_the_start(registry, models)
        except Exception as fault:
            faults.append(fault)
            server.should_exit = True

    registry.in_background(start_models())
    await server.serve([listener])
    if cancelled := server.server_state.tasks:
        await asyncio.wait(cancelled, timeout=_REFUSAL_SECONDS)
    if faults:
        raise faults[0]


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
