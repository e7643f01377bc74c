"""Other people's programs, found on PATH and run on loopback."""

import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx

from tests.service.harness import ROOT, eventually

DEPLOY = ROOT / "deploy"
_DEBIAN = {"promtool": "prometheus"} | {
    name: name for name in ("debootstrap", "openssl", "prometheus")
}


def need(program):
    remedy = "run the tests with make, or `make tools` and put build/tools/bin on PATH"
    if program in _DEBIAN:
        remedy = f"apt-get install {_DEBIAN[program]}"
    assert shutil.which(program), f"{program} is missing: {remedy}"
    return program


def output(program, *arguments, **options):
    """What a command that must succeed prints."""
    result = subprocess.run([need(program), *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


@contextmanager
def started(command, log, client, path):
    """Runs a server, from when `path` answers until the block ends."""

    def answers():
        assert process.poll() is None, log.read_text()[-4000:]
        with suppress(httpx.TransportError):
            return client.get(path).is_success

    need(command[0])
    with log.open("wb") as sink:
        process = subprocess.Popen(command, stdout=sink, stderr=sink)
    try:
        eventually(answers, seconds=300)
        yield process
    finally:
        process.kill()
        process.wait()
