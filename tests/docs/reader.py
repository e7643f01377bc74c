"""Follows a task page as a reader would, in an empty folder.

- Each `sh` and `python` block runs in its own process, and must succeed. Only files carry over.
- A `text` or `json` block straight after one is its standard output, as `results.agrees` reads it.
- `fuseline serve` runs in the background until the next one, or the end of the page.
- The ports 8000 and 8001 become free ones.
- `pip install` installs nothing, and its packages must be there already.
- Unless the exports are real, `exporter/bin/optimum-cli` writes a stand-in. A result that is marked
  `real-numbers` is then compared but for its numbers, and one marked `real-words` need only exist.
"""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

from examples.local_service import local_service
from tests.deploy.programs import free_ports
from tests.docs.containers import Containers
from tests.docs.exports import STAND_INS
from tests.docs.results import agrees
from tests.service.harness import ROOT

OPTIMUM = ROOT / ".venv-optimum"


class Reader(ExitStack):
    def __init__(self, scratch, *, real_exports):
        super().__init__()
        self._real_exports = real_exports
        self._folder = scratch / "reader"
        self._folder.mkdir()
        for name in ("Dockerfile", "deploy"):
            (self._folder / name).symlink_to(ROOT / name)
        self._ports = dict(zip(("8000", "8001"), map(str, free_ports(2)), strict=True))
        self._environment = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "FUSELINE_URL": f"http://127.0.0.1:{self._ports['8000']}",
            "no_proxy": "127.0.0.1,localhost",
        }
        self._service = self.enter_context(ExitStack())
        containers = Containers(self._folder)
        # Commands that do not go to the shell as they are, by how their line starts.
        self._handlers = {
            "fuseline serve": self._serve,
            "pip install": self._check_installed,
            "python -m venv": self._make_exporter,
            "exporter/bin/pip install": self._check_exporter,
            "docker": containers.docker,
            "kubectl": containers.kubectl,
            "helm": containers.helm,
        }
        if not real_exports:
            self._handlers["exporter/bin/optimum-cli export onnx"] = self._export_stand_in

    def follow(self, step):
        if step.language == "python":
            printed = self._run(sys.executable, "-c", self._with_ports(step.code))
        else:
            printed = self._shell_block(step.code)
        if step.shown is None:
            return
        assert set(step.marks) <= {"real-numbers", "real-words"}, step.place
        marks = () if self._real_exports else step.marks
        if "real-words" in marks:
            assert printed.strip() and '"error"' not in printed, f"{step.place} printed:\n{printed}"
        else:
            same = agrees(printed, self._with_ports(step.shown), compare_numbers=not marks)
            assert same, f"{step.place} printed:\n{printed}\nbut the page shows:\n{step.shown}"

    def _shell_block(self, code):
        starts = "|".join(map(re.escape, self._handlers))
        first, *others = re.split(rf"^({starts})(?=\s)((?:.*\\\n)*.*)", code, flags=re.MULTILINE)
        printed = self._bash(self._with_ports(first))
        for start, arguments, script in zip(others[::3], others[1::3], others[2::3], strict=True):
            words = self._bash(f"set -- {arguments}\nfor word; do printf '%s\\0' \"$word\"; done")
            self._handlers[start](*words.split("\0")[:-1])
            printed += self._bash(self._with_ports(script))
        return printed

    def _with_ports(self, text):
        return re.sub(r"(?<![\w.])800[01]\b", lambda port: self._ports[port[0]], text)

    def _bash(self, script):
        return self._run("bash", "-euo", "pipefail", "-c", script)

    def _run(self, *command):
        result = subprocess.run(
            command,
            cwd=self._folder,
            env=os.environ | self._environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=1200,
        )
        assert result.returncode == 0, f"{command[-1]}\n{result.stdout}{result.stderr}"
        return result.stdout

    def _serve(self, *flags):
        self._service.close()
        flags = ("--port", self._ports["8000"], *map(self._with_ports, flags))
        self._service.enter_context(local_service(self._folder, *flags))

    def _check_installed(self, *requirements):
        for name in map(_package, requirements):
            assert version("fuseline" if name == "." else name)

    def _make_exporter(self, name):
        if self._real_exports:
            assert (OPTIMUM / ".installed").exists(), "run `make .venv-optimum/.installed`"
            (self._folder / name).symlink_to(OPTIMUM)
        else:
            (self._folder / name).mkdir()

    def _check_exporter(self, *requirements):
        pinned = re.findall(r"^([\w-]+)==", (ROOT / "zoo/requirements.txt").read_text(), re.M)
        assert set(map(_package, requirements)) <= set(pinned)

    def _export_stand_in(self, *arguments):
        assert (self._folder / "exporter").is_dir()
        STAND_INS[arguments[arguments.index("--model") + 1]](self._folder / arguments[-1])


def _package(requirement):
    return requirement.partition("[")[0]
