"""Workers on a stand-in card that has room for one model of 24 MiB, and not for two."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.kernels.cuda.standin.card import Card
from tests.planner.building import normal, parse
from tests.service.harness import eventually, expect, paused, refused, running

pytestmark = pytest.mark.slow

MIB = 1 << 20
ROOM = 60 * MIB
TABLE = normal(196_608, 32)
# The ballast takes memory, on its way in and out, and no kernel that would have to be interpreted.
LOOKUP = """(int64[batch] ids, int64[batch, n] ballast) => (float[batch, 32] y, int64[batch, n] z) {
    y = Gather(table, ids)
    z = Identity(ballast)
}"""


def needing(mib):
    return {"ids": [7], "ballast": np.zeros((1, 1 + int(mib * MIB / 16)), int)}


def assert_serves(service, name, mib=0):
    y = service.answer(name, needing(mib), outputs=["y"])
    np.testing.assert_array_equal(y.astype(np.float32), TABLE[[7]])


def on_card(folder, card, *flags):
    return running(folder, "--device", "cuda", *flags, environment=card.environment)


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    card = Card(tmp_path_factory.mktemp("card"))
    card.multiprocessors = 2
    return card


@pytest.fixture(scope="module")
def store(tmp_path_factory, card):
    """Two models that have the same files, so they build once."""
    folder = tmp_path_factory.mktemp("service")
    with on_card(folder, card) as roomy:
        for name in "ab":
            roomy.serve(name, parse(LOOKUP, table=TABLE).SerializeToString())
    return folder


class TestOnASmallCard:
    @pytest.fixture(scope="class")
    @classmethod
    def service(cls, store, card):
        card.memory = ROOM
        with on_card(store, card) as service:
            yield service
        card.memory = 1 << 30

    def test_models_that_do_not_fit_together_take_turns(self, service, card):
        for name in "aba":
            assert_serves(service, name)
            assert len(service.children()) == 1
        assert {model["state"] for model in service.get("/models")["models"]} == {"ready"}
        assert service.metric("fuseline_worker_restarts_total") == 0
        assert service.process.pid not in card.held()

    def test_a_run_that_does_not_fit_costs_that_request_alone(self, service):
        assert_serves(service, "a")
        workers = service.children()
        response = service.infer("a", needing(48))
        refused(response, 413, "out_of_memory", "device memory", "cuda:0", "send smaller")
        assert_serves(service, "a")
        assert service.children() == workers

    def test_an_idle_worker_gives_back_what_a_run_took(self, service, card):
        assert_serves(service, "b")
        (worker,) = service.children()
        assert_serves(service, "b", 4)
        grown = card.held()[worker.pid]
        eventually(lambda: card.held()[worker.pid] <= grown - 2 * MIB, seconds=20)
        assert_serves(service, "b")

    def test_a_card_that_others_hold_refuses_a_load_for_now(self, service, card):
        assert_serves(service, "b")
        card.memory = 2 * ROOM
        card.hold(2 * ROOM - 30 * MIB)
        refused(
            service.infer("a", needing(0)), 503, "not_ready", "cuda:0", "too little free memory"
        )
        card.hold(0)
        assert_serves(service, "a")


def test_a_worker_stays_within_its_limit_and_batch_mates_that_fit_are_served(store, card):
    with on_card(store, card, "--max-device-bytes", str(41 * MIB)) as service:
        expect(service.http.delete("/models/b"), 204)
        for _ in range(4):
            assert_serves(service, "a")
        counts = [
            service.metric("fuseline_cuda_graphs_total", model="a", event=event)
            for event in ("captured", "replayed", "dropped")
        ]
        assert counts == [1, 1, 0]
        (worker,) = service.children()
        response = service.infer("a", needing(16))  # it would fit but for the weights
        refused(response, 413, "out_of_memory", "41 MiB", "FUSELINE_MAX_DEVICE_BYTES")

        with ThreadPoolExecutor(8) as threads:
            with paused(worker):
                mates = [threads.submit(assert_serves, service, "a", 3) for _ in range(8)]
                eventually(lambda: service.metric("fuseline_queue_depth") == 7)
            for mate in mates:
                mate.result()
        assert card.held()[worker.pid] <= 41 * MIB
        assert service.children() == {worker}


def test_a_model_that_passes_the_limit_is_refused(store, card):
    with on_card(store, card, "--max-device-bytes", str(16 * MIB)) as service:
        assert "FUSELINE_MAX_DEVICE_BYTES" in service.get("/models/a")["error"]
