from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.service.harness import COUNTER, FOR_EVER, SHORT_COUNT, eventually, expect, refused


@pytest.fixture
def counter(service, request):
    """A model of the test's own, and its worker."""
    name, others = request.node.name[:100], service.children()
    service.serve(name, COUNTER, samples=[SHORT_COUNT])
    (worker,) = service.children() - others
    return name, worker


def occupy(service, pool, name, worker):
    """Start a request that never ends and queue a short one behind it."""
    idle = worker.cpu_times().user
    endless = pool.submit(service.infer, name, FOR_EVER)
    eventually(lambda: worker.cpu_times().user > idle + 0.1)
    queued = pool.submit(service.infer, name, {"steps": 5})
    eventually(lambda: service.metric("fuseline_queue_depth", model=name) == 1)
    return endless, queued


def test_a_deadline_stops_the_run_and_the_same_worker_goes_on(service, counter):
    name, worker = counter
    response = service.infer(name, FOR_EVER, timeout_ms=100)
    refused(response, 504, "deadline_exceeded", "100 ms", "request's timeout_ms")
    assert service.answer(name, {"steps": 4}) == 4
    expect(service.http.patch(f"/models/{name}", json={"timeout_ms": 50}), 200)
    refused(service.infer(name, FOR_EVER), 504, "deadline_exceeded", "model's timeout_ms")
    assert worker in service.children()


def test_a_full_queue_sheds_load_and_a_killed_worker_fails_only_its_request(service, counter):
    name, worker = counter
    expect(service.http.patch(f"/models/{name}", json={"max_queue": 1}), 200)
    with ThreadPoolExecutor(2) as pool:
        endless, queued = occupy(service, pool, name, worker)
        shed = service.infer(name, {"steps": 1})
        worker.kill()
    refused(shed, 429, "queue_full", "max_queue")
    assert shed.headers["retry-after"] == "1"
    refused(endless.result(), 503, "worker_lost", "SIGKILL")
    assert expect(queued.result(), 200)["outputs"]["total"]["data"] == [5]
    assert service.metric("fuseline_worker_restarts_total", model=name) == 1


def test_an_idle_worker_that_dies_is_replaced_before_it_is_needed(service, counter):
    name, worker = counter
    before = service.children()
    worker.kill()
    eventually(lambda: service.children() - before)
    assert service.answer(name, {"steps": 2}) == 2
