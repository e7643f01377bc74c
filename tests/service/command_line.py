"""Ways to run the `fuseline` command: in this process, in a new one, and on a terminal."""

import os
import pty
import select
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from fuseline_service.cli import main
from tests.service.harness import encoder

COMMAND = (sys.executable, "-m", "fuseline_service")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
HOSTILE = "[bold]\x1b[2J\x9b31m"
HOSTILE_AS_TEXT = "[bold]\\x1b[2J\\x9b31m"


@pytest.fixture
def fuseline(tmp_path, monkeypatch, capfd):
    """Runs it in this process and in `tmp_path`. FUSELINE_URL is a port of ours that is closed."""

    def run(*arguments, **variables):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["fuseline", *map(str, arguments)])
            patch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it
            for name, value in variables.items():
                patch.setenv(name, value)
            with pytest.raises(SystemExit) as ending:
                main()
        return subprocess.CompletedProcess(arguments, ending.value.code, *capfd.readouterr())

    (tmp_path / "encoder.onnx").write_bytes(encoder())
    monkeypatch.chdir(tmp_path)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        settings = {
            "FUSELINE_URL": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "FUSELINE_ADMIN_KEY": "",
            "FUSELINE_INFER_KEY": "",
            "FUSELINE_DATA_DIR": "data",
            "FUSELINE_PORT": "0",
            "FUSELINE_THREADS": "1",
        }
        for name, value in (settings | NO_GPU).items():
            monkeypatch.setenv(name, value)
        yield run


def spawned(*arguments, **variables):
    command = [*COMMAND, *map(str, arguments)]
    environment = os.environ | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def fails_with(result, *words, status=1):
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    assert "Traceback" not in result.stderr
    sentence = result.stderr.splitlines()[-1]
    assert sentence.startswith("error: ")
    assert sentence.isprintable()
    for word in words:
        assert word in sentence


def succeeded(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def rows(text):
    return [line.split() for line in text.splitlines()]


class Terminal:
    def __init__(self, process, screen):
        self.process, self._screen, self._shown = process, screen, b""

    def wait_for(self, text):
        while text.encode() not in self._shown:
            assert self._read(), self._shown

    def press_ctrl_c(self):
        """The exit status, and all that was shown."""
        self.process.send_signal(signal.SIGINT)
        while self._read():
            pass
        return self.process.wait(120), self._shown.decode()

    def _read(self):
        assert select.select([self._screen], [], [], 120)[0], self._shown
        with suppress(OSError):  # as Linux reports that the other end has closed
            self._shown += (more := os.read(self._screen, 1 << 16))
            return more
        return b""


@contextmanager
def on_a_terminal(*arguments, **variables):
    screen, theirs = pty.openpty()
    process = subprocess.Popen(
        [*COMMAND, *arguments],
        env=os.environ | {"TERM": "xterm", "COLUMNS": "100"} | variables,
        stdout=theirs,
        stderr=theirs,
        # A shell starts a background job with Ctrl-C ignored, and the tests may be one.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(theirs)
    try:
        yield Terminal(process, screen)
    finally:
        process.kill()
        process.wait()
        os.close(screen)
