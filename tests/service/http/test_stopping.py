"""The end of a service, asked for or not."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.service.harness import adder, ended, eventually, expect, paused, running


def listens(service):
    with socket.socket() as probe:
        return not probe.connect_ex((service.http.base_url.host, service.http.base_url.port))


def test_sigterm_answers_what_runs_and_what_waits_and_then_exits_cleanly(tmp_path):
    with running(tmp_path) as service, ThreadPoolExecutor(4) as pool:
        service.serve("m", adder(1))
        (worker,) = service.children()
        with paused(worker):
            requests = [pool.submit(service.infer, "m", {"x": [x]}) for x in range(4)]
            eventually(lambda: service.metric("fuseline_queue_depth") == 3)
            service.process.terminate()
            eventually(lambda: not listens(service))
        answers = [expect(each.result(), 200)["outputs"]["y"]["data"] for each in requests]
        assert answers == [[1], [2], [3], [4]]
        assert service.process.wait(60) == 0
        assert not worker.is_running()


@pytest.mark.slow
def test_not_even_a_stopped_worker_outlives_a_killed_service(tmp_path):
    with running(tmp_path) as service:
        service.serve("m", adder(1))
        (worker,) = service.children()
        with paused(worker):
            service.process.kill()
            eventually(lambda: ended(worker), seconds=20)
