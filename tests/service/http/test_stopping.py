"""The end of a service, asked for or not."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.service.harness import (
    adder,
    ended,
    eventually,
    expect,
    paused,
    refused,
    response_on,
    running,
)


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


def test_what_outlasts_the_drain_gets_a_503_that_can_be_retried(tmp_path):
    impatient = "import fuseline_service.server as s; s._DRAIN_SECONDS = 0.2"
    command = (sys.executable, "-c", f"{impatient}; import fuseline_service.__main__")
    with running(tmp_path, command=command) as service:
        service.serve("m", adder(1))
        (worker,) = service.children()
        with (
            paused(worker),
            service.half_done("/models?name=late", b"some", 10**6) as upload,
            service.unanswered("m", {"x": [1]}) as first,
            service.unanswered("m", {"x": [2]}) as second,
        ):
            eventually(lambda: service.metric("fuseline_queue_depth") == 1)
            service.process.terminate()
            for response in map(response_on, (upload, first, second)):
                refused(response, 503, "not_ready", "stopping")
                assert response.headers["retry-after"] == "1"
        assert service.process.wait(60) == 0
        assert "Traceback" not in service.log.read_text()


@pytest.mark.slow
def test_not_even_a_stopped_worker_outlives_a_killed_service(tmp_path):
    with running(tmp_path) as service:
        service.serve("m", adder(1))
        (worker,) = service.children()
        with paused(worker):
            service.process.kill()
            eventually(lambda: ended(worker), seconds=20)
