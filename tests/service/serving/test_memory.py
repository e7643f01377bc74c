"""The limit on the memory of all workers together, with room for two small versions."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest

from fuseline_service.errors import ServiceError
from fuseline_service.models.deployment import Machine
from fuseline_service.serving.capacity import Capacity
from fuseline_service.serving.memory import Footprint, WorkerMemory
from fuseline_service.serving.pool import WorkerPool
from fuseline_service.settings import Settings
from tests.service.harness import (
    COUNTER,
    FOR_EVER,
    SHORT_COUNT,
    adder,
    eventually,
    expect,
    parse,
    refused,
    running,
)

pytestmark = pytest.mark.slow

VARIABLE = "FUSELINE_MAX_TOTAL_WORKER_BYTES"
THREE = {"steps": 3}


@pytest.fixture(scope="module")
def limit_and_service(tmp_path_factory):
    """It starts with three stored models. They have the same files, so they build once."""
    folder = tmp_path_factory.mktemp("memory")
    with running(folder) as roomy:
        for name in "abc":
            roomy.serve(name, COUNTER, samples=[SHORT_COUNT])
        limit = int(2.6 * max(worker.memory_info().rss for worker in roomy.children()))
    with running(folder, environment={VARIABLE: str(limit)}) as service:
        yield limit, service


@pytest.fixture
def service(limit_and_service):
    return limit_and_service[1]


def assert_all_ready(service):
    assert {model["state"] for model in service.get("/models")["models"]} == {"ready"}
    for path in ("/v2/health/ready", *(f"/v2/models/{name}/ready" for name in "abc")):
        expect(service.http.get(path), 200)


def test_more_models_than_fit_are_all_ready_and_take_turns(limit_and_service):
    limit, service = limit_and_service
    assert len(service.children()) == 2
    assert "no memory to preload" in service.log.read_text()
    assert "unloaded to free memory" not in service.log.read_text()
    for name in "abca":
        assert_all_ready(service)
        assert service.answer(name, THREE) == 3
        assert sum(worker.memory_info().rss for worker in service.children()) <= limit
    assert service.metric("fuseline_worker_restarts_total") == 0


def test_busy_versions_stay_and_the_one_that_finds_no_room_loses_nothing(service):
    for name in "ab":
        service.answer(name, THREE)
    stored = service.stored()
    with service.unanswered("a", FOR_EVER), service.unanswered("b", FOR_EVER):
        workers = service.children()
        with ThreadPoolExecutor() as threads:  # so that both wait out the same ten seconds
            swap = threads.submit(service.upload, "a", adder(1))
            for response in (service.infer("c", THREE), swap.result()):
                refused(response, 503, "not_ready", "no memory", "'a'", "'b'", VARIABLE)
        assert service.children() == workers
        assert_all_ready(service)
    assert service.stored() == stored
    assert service.answer("c", THREE) == 3


def test_each_worker_of_a_version_counts(service):
    service.answer("a", THREE)
    workers = service.children()
    response = service.http.patch("/models/a", json={"workers": 16})
    refused(response, 413, "out_of_memory", "16 workers", "lower its `workers`", VARIABLE)
    assert service.children() == workers

    expect(service.http.patch("/models/a", json={"workers": 3}), 200)
    assert len(service.children()) == 3
    assert len(service.children() & workers) == 1
    assert_all_ready(service)
    expect(service.http.patch("/models/a", json={"workers": 1}), 200)
    assert service.answer("b", THREE) == 3


def test_a_version_is_replaced_and_rolled_back_while_memory_is_full(service):
    assert service.serve("a", adder(1))["default_version"] == 2
    assert service.answer("a", {"x": [1]}) == [2]
    expect(service.http.patch("/models/a", json={"default_version": 1}), 200)
    assert service.answer("a", THREE) == 3
    assert len(service.children()) <= 2


def test_an_idle_version_gives_way_to_a_worker_that_grows(limit_and_service):
    limit, service = limit_and_service
    # It keeps a tensor of `size` numbers while it counts to `steps`.
    grower = parse("""
        g (int64 size, int64 steps) => (int64 y) <int64 zero = {0}, int64 one = {1}, bool go = {1}>
        {
            numbers = Range(zero, size, one)
            y = Loop(steps, go, zero) <body = step (int64 i, bool more, int64 last)
                => (bool again, int64 next) { again = Identity(more)  next = Gather(numbers, one) }>
        }
    """)
    service.serve("grower", grower, samples=[json.dumps({"size": 2, "steps": 1})])
    service.answer("b", THREE)
    assert service.answer("grower", {"size": 2, "steps": 1}) == 1
    assert len(service.children()) == 2
    with service.unanswered("grower", {"size": limit // 16, **FOR_EVER}):
        eventually(lambda: len(service.children()) == 1)
    assert_all_ready(service)
    assert service.answer("b", THREE) == 3


def test_a_replica_with_room_for_one_worker_follows_the_others(limit_and_service, tmp_path):
    def replica(name, **environment):
        (folder := tmp_path / name).mkdir()
        return running(folder, "--store", str(tmp_path / "store"), environment=environment)

    def follows(number):
        eventually(lambda: small.http.get("/models/m").json().get("default_version") == number)

    half = {VARIABLE: str(limit_and_service[0] // 2)}
    with replica("roomy") as roomy, replica("small", **half) as small:
        roomy.serve("m", adder(1))
        follows(1)
        assert small.answer("m", {"x": [1]}) == [2]
        roomy.serve("m", COUNTER, samples=[SHORT_COUNT])
        follows(2)
        assert small.answer("m", THREE) == 3
        assert "unloaded to free memory" in small.log.read_text()

        expect(roomy.http.patch("/models/m", json={"timeout_ms": 600_000}), 200)
        eventually(lambda: small.get("/models/m")["timeout_ms"] == 600_000)
        with small.unanswered("m", FOR_EVER):
            expect(roomy.http.patch("/models/m", json={"default_version": 1}), 200)
            follows(1)
            expect(small.http.get("/v2/models/m/ready"), 200)
        assert small.answer("m", {"x": [1]}) == [2]
        assert len(small.children()) == 1

        expect(roomy.http.patch("/models/m", json={"workers": 3}), 200)
        eventually(lambda: small.get("/models/m")["workers"] == 3)
        assert small.answer("m", {"x": [1]}) == [2]
        assert expect(small.http.patch("/models/m", json={"workers": 1}), 200)["workers"] == 1


def test_a_worker_that_is_slow_to_end_costs_no_other_version_its_place():
    memory, capacity, ended = WorkerMemory(2), Capacity(3), []

    def pool_of(name):
        @asynccontextmanager
        async def start_worker(copy):
            async with memory.reserve(pool, copy, Footprint(private=1, mapped=0)):
                yield SimpleNamespace(
                    our_kernels=False,
                    streams=None,
                    idle=id,
                    listen=lambda _: asyncio.Event().wait(),
                )
                await asyncio.sleep(0.5)  # as the system takes back gigabytes
                ended.append(name)

        return (pool := WorkerPool(name, start_worker, None, None, capacity, 1))

    async def load_three():
        first, second, third = map(pool_of, "abc")
        await first.load()
        await second.load()
        while second.idle_since is None:
            await asyncio.sleep(0.05)
        await third.load()
        assert ended == ["a"]
        assert second.loaded

    asyncio.run(load_three())


def test_a_worker_that_is_no_longer_wanted_when_its_files_are_ready_is_not_started():
    memory, started = WorkerMemory(9), []

    async def lower_the_workers_meanwhile():
        waiting, files_ready = asyncio.Event(), asyncio.Event()

        @asynccontextmanager
        async def start_worker(copy):
            if copy:
                waiting.set()
                await files_ready.wait()
            async with memory.reserve(pool, copy, Footprint(private=1, mapped=0)):
                started.append(copy)
                yield SimpleNamespace(
                    our_kernels=False, streams=None, idle=id, listen=lambda _: asyncio.Future()
                )

        pool = WorkerPool("a", start_worker, None, None, Capacity(1), 1)
        pool.set_resident(True)
        pool.set_copies(2)
        await waiting.wait()
        pool.set_copies(1)
        files_ready.set()
        await asyncio.sleep(0.05)
        assert (started, pool.loaded, pool.failure) == ([0], True, None)

    asyncio.run(lower_the_workers_meanwhile())


@pytest.mark.parametrize(("given", "fits"), [({}, True), ({"max_total_worker_bytes": 9}, False)])
def test_the_limit_of_one_worker_raises_that_of_all_unless_it_is_set(given, fits):
    machine = Machine(None, (), Settings(max_worker_bytes=1 << 50, **given), None, None)

    async def load():
        pool = WorkerPool("large", None, None, None, Capacity(1), 1)
        with suppress(ServiceError):
            async with machine.memory.reserve(pool, 0, Footprint(private=1 << 50, mapped=0)):
                return True
        return False

    assert asyncio.run(load()) == fits


def test_a_model_is_expected_to_need_its_weights_and_refused_if_they_could_never_fit(tmp_path):
    for name in ("model.onnx.data", "source.onnx.data"):  # the source is only loaded on a fallback
        with (tmp_path / name).open("wb") as file:
            file.truncate(1 << 30)

    async def load():
        pool = WorkerPool("large", None, None, None, Capacity(1), 1)
        async with WorkerMemory(1 << 30).reserve(pool, 0, Footprint.estimate(tmp_path)):
            pass

    with pytest.raises(
        ServiceError, match=f"1,104 MiB .* use a smaller model, or raise {VARIABLE}"
    ):
        asyncio.run(load())
