"""Mixed load, while models are uploaded, replaced and deleted and their workers killed."""

import copy
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest

from tests.service.harness import (
    adder,
    encoder,
    error_against_source,
    eventually,
    expect,
    running,
    tokens,
)

pytestmark = pytest.mark.slow

WARM_CYCLES, CYCLES = 5, 50
MIB = 2**20
TEXTS = [tokens(lengths) for lengths in ([5], [7], [9, 3], [30, 28, 2])]


def amount(version):
    """What a version of "steady" or "passing" adds."""
    return 2 - version % 2


class Soak:
    def __init__(self, service):
        self.service, self.seen, self.cycles = service, Counter(), 0
        self.rush = threading.Event()  # the clients turn to the model that is about to go
        service.serve("text", model := encoder())
        (self.text_worker,) = service.children()
        self.embeddings = [service.answer("text", text) for text in TEXTS]
        for text, embedding in zip(TEXTS, self.embeddings, strict=True):
            assert error_against_source(embedding, model, text) < 1e-4
        # Its first two versions stay, which keeps both built models in the cache.
        self.steady_version = 0
        self.replace_steady(), self.replace_steady()

    def run(self, cycles):
        done = threading.Event()
        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(self.client, seed, done) for seed in range(4)]
            try:
                for _ in range(cycles):
                    self.cycle()
            finally:
                done.set()
        for client in clients:
            self.seen += client.result()

    def cycle(self):
        service, self.cycles = self.service, self.cycles + 1
        others = service.children()
        assert service.serve("passing", adder(amount(self.cycles)))["version"] == self.cycles
        self.rush.set()
        assert service.answer("passing", {"x": [0]}) == [amount(self.cycles)]
        if self.cycles % 10 == 5:
            (worker,) = service.children() - others
            worker.kill()
        expect(service.http.delete("/models/passing"), 204)
        self.rush.clear()
        if self.cycles % 10 == 3:
            self.replace_steady()
        elif self.cycles % 10 == 0:
            self.kill_text_worker()

    def kill_text_worker(self):
        others = self.service.children()
        self.text_worker.kill()
        (self.text_worker,) = eventually(lambda: self.service.children() - others)

    def replace_steady(self):
        self.steady_version += 1
        self.service.serve("steady", adder(amount(self.steady_version)))
        if (old := self.steady_version - 1) > 2:
            expect(self.service.http.delete(f"/models/steady?version={old}"), 204)

    def client(self, seed, done):
        random, seen = np.random.default_rng([seed, self.cycles]), Counter()
        own = copy.copy(self.service)  # with connections of its own, which it closes
        with httpx.Client(base_url=own.http.base_url, timeout=120, trust_env=False) as own.http:
            while not done.wait(0.03):
                rushing = self.rush.wait(random.choice([0, 0, 0.4])) and seed % 2
                name = "passing" if rushing else str(random.choice(["steady", "text", "bad text"]))
                seen[name, self.ask(own, name, random)] += 1
        return seen

    def ask(self, service, name, random):
        """Checks the answer, and returns its code."""
        pick, x = random.integers(len(TEXTS)), random.integers(0, 10**9, random.integers(1, 300))
        if "text" not in name:
            response = service.infer(name, {"x": x})
        else:
            shift = 10**6 if name == "bad text" else 0
            text = TEXTS[pick] | {"input_ids": TEXTS[pick]["input_ids"] + shift}
            response = service.infer("text", text)
        body = response.json()
        if response.status_code != 200:
            return body["code"]
        (output,) = body["outputs"].values()
        answer = np.reshape(output["data"], output["shape"])
        if "text" in name:
            np.testing.assert_allclose(answer, self.embeddings[pick], atol=1e-4)
        else:
            np.testing.assert_array_equal(answer, x + amount(body["version"]))
        return "ok"

    def holdings(self):
        """What the service holds once it has its two lasting workers, and no others."""
        service = self.service
        service.answer("steady", {"x": [0]}), service.answer("text", TEXTS[0])
        eventually(lambda: len(service.children()) == 2)
        process = psutil.Process(service.process.pid)
        return {
            "descriptors": process.num_fds(),
            "scratch folders": len(list(service.data.glob("scratch/*"))),
            "stored files": sum(path.is_file() for path in service.data.glob("store/**/*")),
            "series of the deleted": service.http.get("/metrics").text.count('"passing"'),
        }


def test_no_answer_is_wrong_and_nothing_leaks_over_fifty_loads_and_deletes(tmp_path):
    with running(tmp_path) as service:
        soak, process = Soak(service), psutil.Process(service.process.pid)
        soak.run(WARM_CYCLES)
        held, resident = soak.holdings(), process.memory_info().rss
        soak.run(CYCLES)
        eventually(lambda: all(now <= held[what] for what, now in soak.holdings().items()), 20)
        assert process.memory_info().rss < resident + 4 * MIB
        assert service.metric("fuseline_worker_restarts_total", model="text") == 5
        assert service.metric("fuseline_runtime_fallbacks_total") == 0
        assert "Traceback" not in service.log.read_text()

    allowed = {
        "steady": {"ok"},
        "text": {"ok", "worker_lost"},
        "bad text": {"invalid_input", "worker_lost"},
        "passing": {"ok", "worker_lost", "model_not_found", "version_not_found"},
    }
    assert [(name, code) for name, code in soak.seen if code not in allowed[name]] == []
    assert all(soak.seen[name, "ok"] for name in ("steady", "text", "passing"))
