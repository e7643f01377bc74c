"""The limit on loaded versions. All models here have the same files, so they build once."""

import pytest

from tests.service.harness import adder, eventually, expect, refused, running

pytestmark = pytest.mark.slow

MODEL, ONE = adder(1), {"x": [1]}


def room_for(count, folder):
    return running(folder, environment={"FUSELINE_MAX_LOADED_MODELS": str(count)})


def assert_no_room(response):
    refused(response, 413, "too_many_models", "FUSELINE_MAX_LOADED_MODELS")


def test_idle_versions_give_way_and_a_serving_one_can_always_be_replaced(tmp_path):
    with room_for(2, tmp_path) as service:

        def settles():
            eventually(lambda: len(service.children()) == 2)

        service.serve("a", MODEL)
        service.serve("a", adder(2), activate=False)
        assert service.answer("a", ONE, version=2) == [3]
        service.serve("b", MODEL)
        assert len(service.children()) == 2

        assert_no_room(service.upload("c", MODEL))
        expect(service.http.get("/models/c"), 404)
        assert_no_room(service.infer("a", ONE, version=2))
        assert service.get("/models/a", version=2)["state"] == "ready"

        assert service.serve("b", adder(2))["default_version"] == 2
        expect(service.http.patch("/models/a", json={"default_version": 2}), 200)
        assert service.answer("a", ONE) == service.answer("b", ONE) == [3]
        settles()
        service.serve("b", MODEL, activate=False)
        settles()
        expect(service.http.delete("/models/a", params={"version": 2}), 204)
        assert service.answer("a", ONE) == [2]

        expect(service.http.delete("/models/b"), 204)
        service.serve("c", MODEL)


def test_a_restart_with_more_models_than_room_serves_some_and_says_why_not_all(tmp_path):
    with room_for(2, tmp_path) as service:
        service.serve("a", MODEL), service.serve("b", MODEL)
    with room_for(1, tmp_path) as service:
        models = {model["state"]: model for model in service.get("/models")["models"]}
        inside, outside = models["ready"]["name"], models["failed"]["name"]
        assert "FUSELINE_MAX_LOADED_MODELS" in models["failed"]["error"]
        assert f"no room to load model '{outside}'" in service.log.read_text()
        assert service.answer(inside, ONE) == [2]
        assert_no_room(service.infer(outside, ONE))
        expect(service.http.post(f"/v2/repository/models/{inside}/unload"), 200)
        assert service.answer(outside, ONE) == [2]
        assert service.get(f"/models/{outside}")["state"] == "ready"
