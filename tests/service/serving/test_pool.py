"""A pool with real workers and no HTTP, where the order of events is certain."""

import asyncio
import time
from contextlib import asynccontextmanager

import numpy as np
import psutil
import pytest
import uvloop

from fuseline_service.errors import ServiceError
from fuseline_service.serving import pool as pool_module
from fuseline_service.serving.batching import BatchRules
from fuseline_service.serving.capacity import Capacity
from fuseline_service.serving.dispatcher import QueueEntry
from fuseline_service.serving.pool import WorkerPool
from fuseline_service.serving.worker import start_worker
from fuseline_service.worker.messages import Load
from fuseline_service.worker.runner import Runner
from tests.planner.building import Workshop, parse
from tests.service.harness import paused

# It returns its input, after counting to the largest number in it.
SLOW_ECHO = """(int64[n, k] x) => (int64[n, k] y) <int64 zero = {0}, bool go = {1}> {
    steps = ReduceMax<keepdims = 0>(x)
    nothing = Loop(steps, go, zero) <body = step (int64 i, bool more, int64 same)
        => (bool again, int64 next) { again = Identity(more)  next = Identity(same) }>
    y = Add(x, nothing)
}"""
ENDLESS = AMPLE = 2**62


class Rig:
    """It has a budget of four rows of one number. Rows of other widths do not mix."""

    def __init__(self, built, folder):
        self.built, self.folder = built, folder
        self.rows, self.answered, self.processes, self.broken = [], [], [], set()
        self.pool = WorkerPool(
            "echo",
            self._start,
            lambda: None,
            lambda rows, _: self.rows.append(rows),
            Capacity(1),
            max_response_bytes=AMPLE,
        )
        self.pool.set_rules(BatchRules(4, inputs=frozenset("x"), sequences=frozenset("x")))

    @asynccontextmanager
    async def _start(self, copy):
        built = self.folder if copy in self.broken else self.built
        abandoned, unused = str(self.folder / f"abandoned-{copy}"), str(self.folder / "none")
        others = psutil.Process().children()
        load = Load(str(built), unused, "", unused, 1, 0, abandoned, [], AMPLE, AMPLE)
        async with start_worker(load) as up:
            self.processes += set(psutil.Process().children()) - set(others)
            yield up

    def ask(self, *rows, seconds=60):
        """Requests that are asked with no await between them arrive before any answer does."""

        async def request():
            x = np.array(rows).reshape(len(rows), -1)
            async with asyncio.timeout(seconds):
                job = QueueEntry({"x": x}, ["y"], time.monotonic() + seconds)
                outputs = await self.pool.run(job, 100)
            np.testing.assert_array_equal(outputs.tensors["y"], x)
            self.answered.append(rows[0])

        return asyncio.create_task(request())


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    shop = Workshop(tmp_path_factory.mktemp("echo"), parse(SLOW_ECHO))
    shop.build(samples=[{"x": [[2]]}])
    return shop.output


@pytest.fixture
def play(built, tmp_path):
    async def played(scene):
        rig = Rig(built, tmp_path)
        try:
            async with asyncio.timeout(25):  # under the grace that would replace a stuck worker
                await rig.pool.load()
                await scene(rig)
        finally:
            await rig.pool.close(ServiceError("not_ready", "over"), drain=False)

    return lambda scene: uvloop.run(played(scene))


def test_a_lone_request_goes_at_once_and_a_small_one_between_a_large_ones_pieces(play):
    async def scene(rig):
        large = rig.ask(*range(10, 20))
        await asyncio.gather(large, rig.ask([1, 1]))
        assert rig.rows == [4, 1, 4, 2]
        assert rig.answered == [[1, 1], 10]

    play(scene)


def test_a_run_goes_on_while_anyone_waits_for_it_and_no_longer(play):
    async def scene(rig):
        first, hasty, patient = rig.ask(1), rig.ask(ENDLESS), rig.ask(2)
        await first
        hasty.cancel()
        behind = rig.ask([3, 3])
        assert not (await asyncio.wait([patient, behind], timeout=0.3))[0]
        patient.cancel()
        await behind
        assert rig.rows == [1, 1]
        assert len(rig.processes) == 1

    play(scene)


def test_the_deadline_of_one_request_does_not_stop_its_mates(play):
    async def scene(rig):
        first = rig.ask(1)
        hasty, patient = rig.ask(ENDLESS, seconds=0.5), rig.ask(2)
        behind = rig.ask([3, 3])
        await asyncio.wait([first, hasty])
        assert isinstance(hasty.exception(), TimeoutError)
        assert not (await asyncio.wait([patient, behind], timeout=0.3))[0]
        patient.cancel()
        await behind

    play(scene)


def test_a_run_that_was_sent_ahead_still_counts_as_waiting_and_can_be_dropped(play):
    async def scene(rig):
        first, endless, ahead = rig.ask(1), rig.ask(ENDLESS), rig.ask([2, 2])
        await first
        assert rig.pool.depth == 1
        ahead.cancel(), endless.cancel()
        await rig.ask(3, 3, 3)
        assert rig.rows == [1, 3]

    play(scene)


def test_when_a_worker_dies_in_a_batch_only_the_request_that_kills_it_again_fails(play):
    async def scene(rig):
        first, mate, deadly = rig.ask(1), rig.ask(2), rig.ask(ENDLESS)
        ahead = rig.ask([3, 3])
        await first
        rig.processes[-1].kill()
        await mate
        rig.processes[-1].kill()
        with pytest.raises(ServiceError, match="SIGKILL"):
            await deadly
        await ahead

    play(scene)


@pytest.mark.slow
def test_a_worker_that_hangs_past_a_deadline_is_replaced(play, monkeypatch):
    monkeypatch.setattr(pool_module, "_GRACE_SECONDS", 0)

    async def scene(rig):
        with paused(rig.processes[0]):
            late, behind = rig.ask(1, seconds=0.01), rig.ask(2)
            await behind
        assert isinstance(late.exception(), TimeoutError)
        assert len(rig.processes) == 2

    play(scene)


@pytest.mark.slow
def test_requests_wait_out_a_worker_that_is_killed_while_it_loads(play):
    async def scene(rig):
        others = set(psutil.Process().children())
        rig.processes[0].kill()
        while rig.pool.loaded:
            await asyncio.sleep(0.001)
        waiting = rig.ask(1)
        while not (loading := set(psutil.Process().children()) - others):
            await asyncio.sleep(0.001)
        loading.pop().kill()
        await waiting

    play(scene)


@pytest.mark.slow
def test_a_worker_that_keeps_dying_comes_back_ever_later(play, monkeypatch):
    waits, sleep = [], asyncio.sleep

    async def note(seconds):
        waits.append(seconds)

    async def scene(rig):
        monkeypatch.setattr(pool_module, "_STEADY_SECONDS", AMPLE)
        monkeypatch.setattr(asyncio, "sleep", note)
        for lives in range(1, 4):
            rig.processes[-1].kill()
            while len(waits) < lives:
                await sleep(0.02)
            await rig.ask(lives)
        assert waits == [0, 0.25, 0.5]

    play(scene)


def test_a_copy_that_cannot_load_is_reported_and_fails_no_request(play):
    async def scene(rig):
        endless, behind = rig.ask(ENDLESS), rig.ask(2)
        rig.broken.add(1)
        rig.pool.set_copies(2)
        with pytest.raises(ServiceError):
            await rig.pool.load()
        assert rig.pool.failure is None
        endless.cancel()
        await behind

    play(scene)


def test_a_version_that_is_closed_answers_its_queue_and_then_exits(play):
    async def scene(rig):
        requests = [rig.ask(*range(n, n + 6)) for n in range(3)]
        await asyncio.sleep(0)
        await rig.pool.close(ServiceError("version_not_found", "deleted"))
        await asyncio.gather(*requests)
        assert not rig.processes[0].is_running()

    play(scene)


def test_a_version_that_was_loaded_on_demand_exits_when_idle_and_comes_back(play, monkeypatch):
    monkeypatch.setattr(pool_module, "_IDLE_SECONDS", 0)

    async def scene(rig):
        await rig.ask(1)
        while rig.processes[0].is_running():
            await asyncio.sleep(0.02)
        await rig.ask(2)
        assert len(rig.processes) == 2

    play(scene)


def test_a_workers_idle_threads_soon_leave_the_cores_to_other_models(built):
    options = Runner(built, None, threads=2)._session._session.get_session_options()
    assert options.get_session_config_entry("session.force_spinning_stop") == "1"
    assert int(options.get_session_config_entry("session.intra_op.spin_duration_us")) <= 100
