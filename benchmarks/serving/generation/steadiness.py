"""Whether a service's memory stays flat while it generates."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.serving.generation.clients import Prose, fuseline, stream
from benchmarks.serving.measurements import Bench, table

_REQUESTS, _READINGS, _CLIENTS = 1000, 5, 8


def steadiness(bench: Bench) -> Iterator[str]:
    """Memory over 1,000 completions, of which a third are cancelled"""
    prose, rows = Prose(bench.decoder), []
    with fuseline(bench) as server, ThreadPoolExecutor(_CLIENTS) as pool:

        def ask(number: int) -> None:
            leaves, prompt = number % 3 == 0, prose.prompt(number, 4 + number % 61)
            with stream(server.port, prompt, 1000 if leaves else 1 + number % 16) as response:
                if not (leaves or response.read().endswith(b"[DONE]\n\n")):
                    raise SystemExit(f"request {number} did not end as it should")

        service = psutil.Process(server.pid)
        for first in range(0, _REQUESTS, step := _REQUESTS // _READINGS):
            list(pool.map(ask, range(first, first + step)))
            sizes = service.memory_info().rss, sum(c.memory_info().rss for c in service.children())
            rows.append((first + step, *(f"{size / 1e6:.1f}" for size in sizes)))
    yield from table(("after requests", "the HTTP process, MB", "the worker, MB"), rows)
