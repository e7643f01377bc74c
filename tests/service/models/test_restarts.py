import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.service.harness import (
    COUNTER,
    FOR_EVER,
    SHORT_COUNT,
    adder,
    ended,
    eventually,
    expect,
    paused,
    refused,
    running,
)
from tests.service.stored import children_in

KEPT = adder(5)
SETTINGS = {"max_queue": 9, "max_batch_tokens": 64, "workers": 2}


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """The data of a service that was stopped with two models and one deleted name."""
    folder = tmp_path_factory.mktemp("stopped")
    with running(folder) as service:
        service.serve("kept", KEPT), service.serve("gone", KEPT)
        service.serve("counter", COUNTER, samples=[SHORT_COUNT])
        expect(service.http.patch("/models/kept", json=SETTINGS), 200)
        expect(service.http.delete("/models/gone"), 204)
        children = service.children()
    assert all(map(ended, children))
    assert not any(service.data.glob("scratch/*"))
    return folder


@pytest.fixture
def folder(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "copy")


def test_models_come_back_and_known_files_need_no_build(folder):
    with running(folder, environment={"FUSELINE_MAX_BUILD_SECONDS": "0.001"}) as service:
        assert [model["name"] for model in service.get("/models")["models"]] == ["counter", "kept"]
        assert SETTINGS.items() <= service.get("/models/kept").items()
        assert service.answer("kept", {"x": [1]}) == [6]
        assert expect(service.upload("kept", KEPT), 200)["plan_cached"]
        revived = service.serve("gone", KEPT)
        assert (revived["version"], revived["plan_cached"]) == (2, True)
        refused(service.upload("new", adder(6)), 413, "build_limit", "FUSELINE_MAX_BUILD_SECONDS")


@pytest.mark.slow
def test_a_killed_service_takes_its_children_along_and_resumes_what_it_accepted(folder):
    with running(folder) as service, ThreadPoolExecutor(1) as pool:
        workers = service.children()
        busy = pool.submit(service.infer, "counter", FOR_EVER)
        expect(service.upload("accepted", adder(8), wait=False), 202)
        children = workers | eventually(lambda: service.children() - workers)
        service.process.kill()
        eventually(lambda: all(map(ended, children)), seconds=10)
        assert isinstance(busy.exception(), httpx.TransportError)
    debris = set(folder.glob("data/scratch/*"))
    with running(folder) as service:
        assert debris and not any(path.exists() for path in debris)
        eventually(lambda: service.get("/models/accepted")["state"] == "ready")
        assert service.answer("accepted", {"x": [1]}) == [9]


@pytest.mark.slow
def test_a_request_in_progress_outlasts_sigterm(folder):
    with running(folder) as service, ThreadPoolExecutor(1) as pool:
        workers = service.children()
        idle = sum(worker.cpu_times().user for worker in workers)
        busy = pool.submit(service.infer, "counter", FOR_EVER, timeout_ms=5000)
        eventually(lambda: sum(worker.cpu_times().user for worker in workers) > idle + 0.1)
        service.process.terminate()
        refused(busy.result(), 504, "deadline_exceeded")
        service.process.wait(30)
        assert all(map(ended, workers))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["missing", "damaged"])
def test_cache_entries_are_rebuilt(folder, fault):
    cache = folder / "data/store/cache"
    if fault == "missing":
        shutil.rmtree(cache)
    for path in cache.glob("built/*/*/*"):
        if path.name != "record":
            path.write_bytes(path.read_bytes()[::-1])
    with running(folder) as service:
        assert service.answer("kept", {"x": [1]}) == [6]


@pytest.mark.slow
def test_a_damaged_upload_is_reported_and_uploading_it_again_mends_it(folder):
    shutil.rmtree(folder / "data/store/cache")
    (blob,) = (path for path in folder.glob("data/store/blobs/*") if path.read_bytes() == KEPT)
    blob.write_bytes(adder(4))
    with running(folder) as service:
        assert "damaged" in service.get("/models/kept")["error"]
        refused(service.infer("kept", {"x": [1]}), 503, "damaged_store", "upload the model again")
        assert service.answer("counter", {"steps": 2}) == 2
        failed = {"model": "kept", "state": "failed", "default": "true"}
        assert service.metric("fuseline_model_versions", **failed) == 1
        expect(service.upload("kept", KEPT), 200)
        assert service.metric("fuseline_model_versions", **failed) == 0
        assert service.metric("fuseline_model_versions", model="kept", state="ready") == 1
        assert service.answer("kept", {"x": [1]}) == [6]


def test_a_build_past_its_memory_is_ended_and_leaves_nothing(tmp_path):
    with running(tmp_path, environment={"FUSELINE_MAX_BUILD_BYTES": "1000000"}) as service:
        refused(service.upload("large", KEPT), 413, "build_limit", "FUSELINE_MAX_BUILD_BYTES")
        assert not service.children()
        assert not service.stored()


@pytest.mark.slow
def test_a_damaged_record_is_reported_and_the_other_models_start(folder):
    (record,) = (
        path for path in folder.glob("data/store/models/*") if '"kept"' in path.read_text()
    )
    record.write_text(record.read_text()[:20])
    with running(folder) as service:
        assert f"{record.name} is damaged" in service.log.read_text()
        assert service.metric("fuseline_model_versions", state="damaged") == 1
        assert service.answer("counter", {"steps": 2}) == 2
        refused(service.upload("kept", adder(6)), 503, "damaged_store", "restore or remove it")
        assert KEPT in service.stored().values()


@pytest.mark.slow
def test_past_max_builds_uploads_are_refused_while_stored_versions_wait_their_turn(folder):
    shutil.rmtree(folder / "data/store/cache")
    limits = {"FUSELINE_MAX_BUILDS": "1", "FUSELINE_MAX_CACHE_BYTES": "1"}
    with running(folder, environment=limits) as service, ThreadPoolExecutor(1) as pool:
        assert service.answer("counter", {"steps": 2}) == 2  # both were built at the start
        expect(service.http.patch("/models/kept", json={"workers": 1}), 200)
        service.serve("kept", adder(6))
        eventually(lambda: len(service.children()) == 2)
        expect(service.upload("next", adder(7), wait=False), 202)
        with paused(eventually(lambda: children_in(service, "build_process")).pop()):
            stored = service.stored()
            refusal = service.upload("more", adder(8))
            refused(refusal, 429, "too_many_builds", "FUSELINE_MAX_BUILDS")
            assert "Retry-After" in refusal.headers and service.stored() == stored
            refused(service.http.post("/models/kept/replan"), 429, "too_many_builds")
            expect(service.upload("next", adder(7), wait=False), 202)
            expect(service.upload("kept", adder(6)), 200)
            # That upload's sweep has kept only the built models that serve.
            assert len(list(service.data.glob("store/cache/built/*"))) == 2
            evicted = pool.submit(service.answer, "kept", {"x": [1]}, version=1)
            eventually(lambda: service.metric("fuseline_queue_depth", model="kept"))
        assert evicted.result() == [6]
        service.serve("more", adder(8))
