"""A store as a rollback finds it: some versions have options that only a later release knows."""

import json
import shutil

import pytest

from fuseline_service.store.records import name_digest
from tests.service.harness import ROOT, UNTUNED, adder, expect, refused, running

RECORD = f"store/models/{name_digest('adder')}.json"
# Beside the fixture's version 2, which serves: the state, the options, and a word of the error.
LATER = {
    3: ("ready", {"tuning": "off", "novelty": {"depth": [1, 2.5]}}, "no option 'novelty'"),
    4: ("ready", {"precision": "fp4"}, "precision"),
    5: ("ready", {"disabled_engines": ["novelty"]}, "no engine 'novelty'"),
    6: ("building", {"novelty": True}, "no option 'novelty'"),
}


def write_store(folder, default):
    data = folder / "data"
    shutil.copytree(ROOT / "tests/fixtures/store-format-1", data / "store")
    (data / f"store/models/{name_digest('product')}.json").unlink()
    record = json.loads((data / RECORD).read_bytes())
    last = record["versions"]["3"]
    for number, (state, options, _) in LATER.items():
        recipe = last["recipe"] | {"options": options}
        record["versions"][str(number)] = last | {"state": state, "recipe": recipe}
    record |= {"last_version": max(LATER), "default_version": default}
    (data / RECORD).write_text(json.dumps(record))


def stored(service, number):
    return json.loads((service.data / RECORD).read_bytes())["versions"][str(number)]


@pytest.fixture(scope="module")
def rolled_back(tmp_path_factory):
    write_store(folder := tmp_path_factory.mktemp("rolled-back"), default=2)
    with running(folder) as service:
        yield service


@pytest.mark.parametrize("number", LATER)
def test_a_version_with_an_unknown_option_or_value_fails_alone(rolled_back, number):
    words = ("this release doesn't know", LATER[number][2])
    view = rolled_back.get("/models/adder", version=number)
    assert view["state"] == "failed"
    assert all(word in view["error"] for word in words)
    refused(rolled_back.infer("adder", {"x": [0]}, version=number), 503, "not_ready", *words)
    response = rolled_back.http.patch("/models/adder", json={"default_version": number})
    refused(response, 503, "not_ready", *words)
    response = rolled_back.http.post(f"/models/adder/replan?version={number}")
    refused(response, 400, "invalid_options", *words)
    assert rolled_back.answer("adder", {"x": [0]}) == [2]


def test_the_files_of_a_released_version_are_known_again_however_defaults_are_spelled(rolled_back):
    for options in (UNTUNED, UNTUNED | {"padding": "keep"}):
        assert expect(rolled_back.upload("adder", adder(2), options=options), 200)["version"] == 2


def test_a_replan_stores_only_the_given_options_and_keeps_unknown_ones_whole(rolled_back):
    given = UNTUNED | {"padding": "keep"}
    response = rolled_back.http.post("/models/adder/replan?version=3&activate=false", json=given)
    number = expect(response, 201)["version"]
    assert rolled_back.answer("adder", {"x": [0]}, version=number) == [3]
    assert stored(rolled_back, number)["recipe"]["options"] == given
    for number, (state, options, _) in LATER.items():
        version = stored(rolled_back, number)
        assert (version["state"], version["recipe"]["options"]) == (state, options)


@pytest.mark.slow
def test_a_default_version_with_an_unknown_option_is_refused_until_another_is_chosen(tmp_path):
    write_store(tmp_path, default=3)
    with running(tmp_path) as service:
        assert service.get("/readyz") == {"status": "ready"}
        refused(service.infer("adder", {"x": [0]}), 503, "not_ready", "version 3", "'novelty'")
        assert service.answer("adder", {"x": [0]}, version=2) == [2]
        expect(service.http.patch("/models/adder", json={"default_version": 2}), 200)
        assert service.answer("adder", {"x": [0]}) == [2]
        number = service.serve("adder", adder(3))["version"]
        assert stored(service, number)["recipe"]["options"] == UNTUNED
