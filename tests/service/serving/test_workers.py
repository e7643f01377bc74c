import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fuseline_service.building.device import check_alike
from fuseline_service.building.messages import DeviceInfo
from fuseline_service.errors import ServiceError
from fuseline_service.models.deployment import Deployment, Machine
from fuseline_service.settings import Settings
from fuseline_service.store.records import BuildRecipe, TritonConfig
from tests.service.harness import (
    COUNTER,
    FOR_EVER,
    SHORT_COUNT,
    adder,
    ended,
    eventually,
    expect,
    refused,
)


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


def test_a_run_stops_when_its_client_leaves(service, counter):
    name, worker = counter
    idle = worker.cpu_times().user
    with service.unanswered(name, FOR_EVER):
        eventually(lambda: worker.cpu_times().user > idle + 0.1)
    assert service.answer(name, {"steps": 4}, timeout_ms=20_000) == 4
    assert worker in service.children()


def set_workers(service, name, count):
    view = expect(service.http.patch(f"/models/{name}", json={"workers": count}), 200)
    assert (view["workers"], view["device"]) == (count, "cpu")


def test_a_second_worker_takes_what_waits_behind_the_first(service, counter):
    name, worker = counter
    with ThreadPoolExecutor(2) as pool:
        endless, queued = occupy(service, pool, name, worker)
        set_workers(service, name, 2)
        assert expect(queued.result(), 200)["outputs"]["total"]["data"] == [5]
        assert not endless.done()
        worker.kill()
    refused(endless.result(), 503, "worker_lost")
    expect(service.http.delete(f"/models/{name}"), 204)


def test_workers_come_and_go_under_load_and_a_new_version_starts_with_all_of_them(service):
    others, done = service.children(), threading.Event()
    service.serve("copies", adder(1))

    def own():
        return {child for child in service.children() - others if not ended(child)}

    def client(x):
        while not done.wait(0.005):
            body = expect(service.infer("copies", {"x": [x]}), 200)
            assert body["outputs"]["y"]["data"] == [x + body["version"]]

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(client, x) for x in (10, 20, 30)]
        try:
            set_workers(service, "copies", 2)
            assert len(old := own()) == 2
            service.serve("copies", adder(2))
            assert len(own() - old) == 2
            set_workers(service, "copies", 1)
            eventually(lambda: len(own()) == 1)
        finally:
            done.set()
    for each in clients:
        each.result()
    assert own().isdisjoint(old)
    assert service.metric("fuseline_worker_restarts_total", model="copies") == 0


def card(index, model="H100"):
    return DeviceInfo(f"cuda:{index}", "cuda", index, model, f"key of {model}", "")


def test_copies_go_to_the_listed_devices_in_turn():
    assert Settings.read(device="cuda:3,cuda:1").device == "cuda:3,cuda:1"
    check_alike(cards := (card(3), card(1)))
    machine = Machine(None, cards, Settings.read(), None, None)
    recipe = BuildRecipe(upload="0" * 64, options={})
    deployment = Deployment(machine, "m", recipe)
    assert [deployment.device_of(copy).index for copy in range(3)] == [3, 1, 3]
    deployment.set_config(TritonConfig(fields={}, cards=[1, 1]))
    assert [deployment.device_of(copy).index for copy in range(3)] == [1, 1, 3]


def test_devices_that_one_build_would_not_suit_are_refused():
    with pytest.raises(ServiceError, match=r"cuda:0 \(H100\) and cuda:1 \(T4\) differ"):
        check_alike([card(0), card(1, "T4")])


@pytest.mark.parametrize("devices", ["cpu,cuda:0", "cuda:0,", "cuda,cuda:1", "cuda:1,cuda:01"])
def test_a_list_of_devices_names_each_card_once(devices):
    with pytest.raises(ServiceError, match="--device"):
        Settings.read(device=devices)
