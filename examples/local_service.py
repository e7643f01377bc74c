"""Runs `fuseline serve` on a free loopback port for as long as a `with` block lasts."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx

_START_SECONDS = 180


class LocalService(NamedTuple):
    client: httpx.Client
    process: subprocess.Popen[bytes]
    log: Path


@contextmanager
def local_service(
    folder: Path,
    *flags: str,
    command: Sequence[str] = (sys.executable, "-m", "fuseline_service"),
    environment: Mapping[str, str] = {},
) -> Iterator[LocalService]:
    """`folder` gets the data directory and the log."""
    log = folder / "service.log"
    address = ("--host", "127.0.0.1", "--port", "0", "--data-dir", str(folder / "data"))
    with log.open("wb") as sink:
        process = subprocess.Popen(
            [*command, "serve", *address, *flags],
            cwd=folder,
            env={**os.environ, **environment},
            stdout=sink,
            stderr=sink,
        )
    deadline = time.monotonic() + _START_SECONDS

    def pause() -> None:
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"the service did not start:\n{log.read_text()}")
        time.sleep(0.02)

    try:
        while not (found := re.search(r"listening on (\S+:\d+)\D", log.read_text())):
            pause()
        with httpx.Client(base_url=found[1], timeout=1800, trust_env=False) as client:
            while not _is_ready(client):
                pause()
            yield LocalService(client, process, log)
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


def _is_ready(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/readyz").is_success
    return False
