"""`fuseline` behind another HTTP server: other_http_servers.py uvicorn|granian serve [FLAGS]"""

import asyncio
import signal
import socket
import sys
from types import SimpleNamespace

from granian.constants import HTTPModes, Interfaces
from granian.server.embed import Server
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fuseline_service import server
from fuseline_service.cli import main


class Granian:
    """It has as much of uvicorn's server as the service uses."""

    server_state = SimpleNamespace(tasks=())

    def __init__(self, app: ASGIApp, grpc: object) -> None:
        self._app = app

    async def serve(self, sockets: list[socket.socket]) -> None:
        # Granian binds the port by itself.
        address, port = sockets[0].getsockname()
        sockets[0].close()
        kind = {"interface": Interfaces.ASGI, "http": HTTPModes.http1, "websockets": False}
        granian = Server(self._app, address, port, **kind)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, granian.stop)
        await granian.serve()


if __name__ == "__main__":
    if sys.argv.pop(1) == "granian":
        server._HttpServer = Granian
    else:
        server.Connection = HttpToolsProtocol
    main()
