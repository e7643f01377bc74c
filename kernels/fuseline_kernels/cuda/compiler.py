"""Compiles each specialization once, in child processes.

A child keeps Triton's memory, its printing and any crash of LLVM away from the planner.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from importlib.util import find_spec
from queue import Empty, SimpleQueue

from fuseline_kernels.cuda.specialization import Cubin, Specialization, read_cubins
from fuseline_kernels.support import Execution, Unavailable

_MOST_CHILDREN = 8  # each holds about 300 MB


def require_triton() -> None:
    if find_spec("triton") is None:
        raise Unavailable(
            "Triton, which compiles the CUDA kernels, is missing: install fuseline[cuda]"
        )


def _end(process: subprocess.Popen[bytes], cache: tempfile.TemporaryDirectory[str]) -> None:
    process.kill()
    process.communicate()
    cache.cleanup()


class _Child:
    """A running `compile_server`, which ends when this object does."""

    def __init__(self) -> None:
        # The plan cache keeps the cubins, so Triton's cache is temporary unless the user names one.
        cache = tempfile.TemporaryDirectory(prefix="fuseline-triton-")
        environment = {"TRITON_CACHE_DIR": cache.name, **os.environ}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        environment["TRITON_INTERPRET"] = "0"
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "fuseline_kernels.cuda.compile_server"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
        )
        weakref.finalize(self, _end, self.process, cache)

    def ask(self, source: Specialization) -> Cubin | str:
        """The cubin, or why there is none."""
        requests, replies = self.process.stdin, self.process.stdout
        assert requests and replies
        try:
            os.write(requests.fileno(), json.dumps(asdict(source)).encode() + b"\n")
            reply = replies.read(int(replies.readline()))
        except (BrokenPipeError, ValueError):
            return f"the compiler ended with status {self.process.wait()}"
        return next(read_cubins(reply), None) or reply.decode(errors="replace")


class Compiler:
    def __init__(self) -> None:
        self._results: dict[Specialization, Cubin | str] = {}
        self._idle: SimpleQueue[_Child] = SimpleQueue()
        self._lock = threading.Lock()

    def prepare(self, sources: Iterable[Specialization]) -> None:
        with self._lock:
            missing = [source for source in dict.fromkeys(sources) if source not in self._results]
            if not missing:
                return
            with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_CHILDREN)) as pool:
                self._results.update(zip(missing, pool.map(self._compile, missing), strict=True))
            # Starting a child costs as much as a small kernel, so two stay for the next call.
            while self._idle.qsize() > 2:
                self._idle.get()

    def _compile(self, source: Specialization) -> Cubin | str:
        try:
            child = self._idle.get_nowait()
        except Empty:
            child = _Child()
        result = child.ask(source)
        if child.process.poll() is None:
            self._idle.put(child)
        return result

    def cubin(self, source: Specialization) -> Cubin:
        self.prepare([source])
        result = self._results[source]
        if isinstance(result, str):
            raise Execution(f"{source.entry} did not compile for sm_{source.capability}: {result}")
        return result

    def export(self, sources: Iterable[Specialization]) -> bytes:
        results = map(self._results.get, dict.fromkeys(sources))
        return b"".join(result.image() for result in results if isinstance(result, Cubin))

    def preload(self, images: bytes) -> None:
        self._results.update((cubin.source, cubin) for cubin in read_cubins(images))
