import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.service.harness import (
    UNTUNED,
    adder,
    ended,
    eventually,
    expect,
    parse,
    paused,
    refused,
    suspend,
)

ONE, TWO = adder(1), adder(2)


def served(service, name, **fields):
    """The version that answers, and the amount that it adds."""
    body = expect(service.infer(name, {"x": [0]}, **fields), 200)
    return body["version"], *body["outputs"]["y"]["data"]


def patch(service, name, **settings):
    return service.http.patch(f"/models/{name}", json=settings)


def test_swapping_versions_under_load_fails_no_request_and_ends_the_old_worker(service):
    others = service.children()
    service.serve("swap", ONE)
    (old_worker,) = service.children() - others
    done = threading.Event()

    def client(own):
        versions, last = [], False
        while not last:
            last = done.wait(0.005)
            body = expect(service.infer("swap", {"x": [own] * own}), 200)
            assert body["outputs"]["y"]["data"] == [own + body["version"]] * own
            versions.append(body["version"])
        return versions

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(client, own) for own in (1, 20, 300)]
        try:
            service.serve("swap", TWO)
        finally:
            done.set()
    for versions in (each.result() for each in clients):
        assert versions == sorted(versions)
        assert set(versions) == {1, 2}
    eventually(lambda: ended(old_worker))
    assert served(service, "swap", version=1) == (1, 1)


@pytest.mark.slow
def test_switching_back_and_forth_under_load_fails_no_request(service):
    service.serve("seesaw", ONE), service.serve("seesaw", TWO, activate=False)
    done = threading.Event()

    def client(own):
        while not done.wait(0.002):
            body = expect(service.infer("seesaw", {"x": [own] * own}), 200)
            assert body["outputs"]["y"]["data"] == [own + body["version"]] * own

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client, own) for own in (1, 2, 30, 400)]
        try:
            for number in (2, 1, 2, 1):
                expect(patch(service, "seesaw", default_version=number), 200)
                assert served(service, "seesaw") == (number, number)
        finally:
            done.set()
    for each in clients:
        each.result()


@pytest.mark.slow
def test_the_old_version_answers_its_queue_after_the_new_one_has_taken_over(service):
    others = service.children()
    service.serve("drain", ONE)
    (old_worker,) = service.children() - others
    with ThreadPoolExecutor(3) as pool, paused(old_worker):
        early = [pool.submit(served, service, "drain") for _ in range(3)]
        eventually(lambda: service.metric("fuseline_queue_depth", model="drain") == 2)
        service.serve("drain", TWO)
        assert served(service, "drain") == (2, 2)
    assert [each.result() for each in early] == [(1, 1)] * 3
    eventually(lambda: ended(old_worker))


@pytest.mark.slow
def test_a_version_has_had_a_real_run_before_it_serves(service):
    # It refuses the ones that a first run has where there is no sample.
    picky = parse("g (int64[n] x) => (int64[n] y) <int64[1] t = {7}> { y = Gather(t, x) }")
    service.serve("warm", ONE)
    service.serve("warm", picky, samples=['{"x": [0]}'])
    service.serve("warm", picky)
    states = re.findall(r"model 'warm': a worker on cpu is (\w+)", service.log.read_text())
    assert states == ["warm", "warm", "cold"]
    assert service.metric("fuseline_batch_rows_count", model="warm") == 0
    assert served(service, "warm") == (3, 7)


@pytest.mark.slow
def test_inference_goes_on_while_an_upload_arrives_and_while_it_builds(service):
    service.serve("undisturbed", ONE)
    with service.half_done("/models?name=undisturbed", ONE[:10], 10**6):
        assert served(service, "undisturbed") == (1, 1)
    others = service.children()
    with ThreadPoolExecutor(1) as pool:
        upload = pool.submit(service.serve, "undisturbed", adder(23))
        with paused(eventually(lambda: service.children() - others).pop()):
            assert served(service, "undisturbed") == (1, 1)
            assert not upload.done()
    assert served(service, "undisturbed") == (upload.result()["version"], 23)


def test_a_failed_upload_leaves_the_serving_version_and_its_worker_as_they_were(service):
    service.serve("unmoved", ONE)
    before = service.get("/models/unmoved"), service.stored()
    workers = service.children()
    refused(service.upload("unmoved", b"not a model"), 422, "invalid_model")
    assert (service.get("/models/unmoved"), service.stored()) == before
    assert service.children() <= workers
    assert served(service, "unmoved") == (1, 1)


def test_an_inactive_version_can_be_tried_then_switched_to_and_from(service):
    service.serve("trial", ONE)
    assert service.serve("trial", TWO, activate=False)["default_version"] == 1
    assert expect(service.upload("trial", TWO, activate=False), 200)["version"] == 2
    assert served(service, "trial") == (1, 1)
    assert served(service, "trial", version=2) == (2, 2)
    for number in (2, 1):
        assert expect(patch(service, "trial", default_version=number), 200)["version"] == number
        assert served(service, "trial") == (number, number)
    refused(patch(service, "trial", default_version=3), 404, "version_not_found", "1, 2")


@pytest.mark.slow
def test_a_new_default_that_breaks_callers_says_so_however_it_takes_over(service):
    renamed = parse("g (int64[n] x) => (int64[n] z) { z = Neg(x) }")
    lacks_y, lacks_z = (
        "The output 'y' of version 1 is gone.",
        "The output 'z' of version 2 is gone.",
    )
    assert service.serve("unfit", ONE)["warnings"] == []
    assert service.serve("unfit", renamed)["warnings"] == [lacks_y]
    assert expect(patch(service, "unfit", max_queue=9), 200)["warnings"] == [lacks_y]
    assert f"version 2 is now the default, and may break callers: {lacks_y}" in (
        service.log.read_text()
    )
    assert expect(patch(service, "unfit", default_version=1), 200)["warnings"] == [lacks_z]
    assert service.get("/models/unfit", version=2)["warnings"] == []

    expect(service.upload("unfit", renamed, wait=False), 202)
    eventually(lambda: service.get("/models/unfit")["version"] == 3)
    assert service.get("/models/unfit")["warnings"] == [lacks_y]
    expect(service.http.delete("/models/unfit?version=3"), 204)
    assert service.get("/models/unfit")["warnings"] == ["The output 'z' of version 3 is gone."]
    assert served(service, "unfit") == (1, 1)  # not version 2, which was rolled back


@pytest.mark.slow
def test_more_workers_go_to_the_successor_of_a_default_that_is_deleted_meanwhile(service):
    service.serve("handed", ONE), service.serve("handed", TWO)
    before = service.children()
    with ThreadPoolExecutor(1) as pool:
        change = pool.submit(patch, service, "handed", workers=2)
        suspend(eventually(lambda: service.children() - before).pop())  # the delete kills it
        expect(service.http.delete("/models/handed?version=2"), 204)
    view = expect(change.result(), 200)
    assert (view["version"], view["workers"]) == (1, 2)
    expect(service.http.delete("/models/handed"), 204)


@pytest.mark.slow
def test_numbers_are_never_reused_and_a_deleted_model_leaves_no_series(service):
    service.serve("numbered", ONE), service.serve("numbered", TWO)
    assert served(service, "numbered") == (2, 2)
    expect(service.http.delete("/models/numbered?version=2"), 204)
    assert served(service, "numbered") == (1, 1)
    assert service.metric("fuseline_requests_total", model="numbered", version="2") == 0
    expect(service.http.delete("/models/numbered"), 204)
    refused(service.http.get("/models/numbered"), 404, "model_not_found")
    refused(service.http.delete("/models/numbered"), 404, "model_not_found")
    assert "numbered" not in service.http.get("/metrics").text
    assert service.serve("numbered", ONE)["version"] == 3


def test_without_waiting_a_version_builds_then_serves_until_deleted_with_its_files(service):
    model, before = adder(7), service.children()
    assert expect(service.upload("later", model, wait=False), 202)["state"] == "building"
    refused(service.infer("later", {"x": [0]}), 503, "not_ready", "building")
    assert expect(service.upload("later", model, wait=False), 202)["version"] == 1
    eventually(lambda: service.get("/models/later")["state"] == "ready")
    assert served(service, "later") == (1, 7)

    assert model in service.stored().values()
    built = set(service.data.glob("store/cache/built/*"))
    expect(service.http.delete("/models/later"), 204)
    assert model not in service.stored().values()
    assert len(built - set(service.data.glob("store/cache/built/*"))) == 1
    assert service.children() <= before


def test_deleting_a_version_that_is_building_ends_its_build(service):
    before, stored = service.children(), service.stored()
    expect(service.upload("abandoned", adder(11), wait=False), 202)
    eventually(lambda: service.children() - before)
    expect(service.http.delete("/models/abandoned"), 204)
    assert service.children() <= before
    assert len(service.stored()) == len(stored) + 1  # the record that keeps its last number


@pytest.mark.slow
def test_without_waiting_a_failure_is_reported_and_the_old_version_goes_on(service):
    service.serve("steady", ONE)
    expect(service.upload("steady", b"not a model", wait=False), 202)
    eventually(lambda: service.get("/models/steady", version=2)["state"] == "failed")
    assert "ONNX" in service.get("/models/steady", version=2)["error"]
    refused(patch(service, "steady", default_version=2), 503, "not_ready", "failed to build")
    assert served(service, "steady") == (1, 1)


@pytest.mark.slow
def test_replanning_makes_a_version_from_the_stored_files_without_the_cache(service):
    service.serve("again", ONE)
    again = expect(service.http.post("/models/again/replan"), 201)
    assert (again["version"], again["plan_cached"]) == (2, False)
    options = {**UNTUNED, "tolerance": 0.001}
    expect(service.http.post("/models/again/replan", json=options), 201)
    assert options.items() <= service.get("/models/again/plan")["options"].items()
    assert served(service, "again") == (3, 1)


@pytest.mark.parametrize(
    ("settings", "code", "words"),
    [
        ({"workers": 1000}, "invalid_request", "workers"),
        ({"max_batch_tokens": 0}, "invalid_request", "max_batch_tokens"),
        ({"max_queue": 0}, "invalid_request", "max_queue"),
        ({"timeout": 5}, "invalid_request", "did you mean 'timeout_ms'"),
    ],
)
def test_a_setting_that_makes_no_sense_is_refused(service, settings, code, words):
    service.upload("settings", ONE)
    refused(patch(service, "settings", **settings), 400, code, words)
