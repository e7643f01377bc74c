import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from fuseline_planner.options import Options
from fuseline_service.errors import ServiceError
from fuseline_service.store.caches import PlanCache
from fuseline_service.store.folder import Folder
from fuseline_service.store.records import Model, Recipe, Upload, Version, digest_of
from fuseline_service.store.store import Store


@pytest.fixture
def store(tmp_path):
    return Store(Folder(tmp_path / "store"))


def hold(store, tmp_path, content):
    (path := tmp_path / content).write_text(content)
    upload = Upload(model=digest_of(path))
    return upload, store.hold(upload, {upload.model: path})


def version(upload="0" * 64, state="ready", **fields):
    return Version(recipe=Recipe(upload=upload, options=Options()), state=state, **fields)


def test_writers_that_race_get_distinct_versions(tmp_path):
    def add(_):
        replica = Store(Folder(tmp_path))
        return replica.catalog.update("m", lambda model: model.add(version()))[1]

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(add, range(24))) == list(range(1, 25))


def test_a_slow_build_does_not_displace_a_later_version():
    model = Model(name="m")
    slow = model.add(version(state="building"))
    later = model.add(version())
    model.settle(slow, "ready")
    assert model.default_version == later


def test_deleting_the_default_never_activates_a_version_on_trial():
    model = Model(name="m")
    model.add(version()), model.add(version(activate=False)), model.add(version())
    model.remove([3])
    assert model.default_version == 1


def test_sweeping_spares_what_is_recorded_or_held(store, tmp_path):
    uploads = {name: hold(store, tmp_path, name) for name in ("recorded", "held", "orphan")}
    store.catalog.update("m", lambda model: model.add(version(uploads["recorded"][1])))
    store.release(uploads["recorded"][0]), store.release(uploads["orphan"][0])
    store.sweep()
    left = {store.objects.get(key) for key in store.objects.keys("blobs")}
    assert left & {b"recorded", b"held", b"orphan"} == {b"recorded", b"held"}


def test_a_damaged_record_hides_no_other_and_costs_no_blob(store, tmp_path):
    upload, digest = hold(store, tmp_path, "weights")
    store.catalog.update("torn", lambda model: model.add(version(digest)))
    store.release(upload)
    (key,) = store.objects.keys("models")
    store.objects.put(key, b'{"name": "to')
    store.catalog.update("whole", lambda model: None)
    store.sweep()
    models, faults = store.catalog.read()
    assert ([model.name for model in models], len(faults)) == (["whole"], 1)
    assert (
        store.uploads.check_out_model(upload, tmp_path / "out", link=False).read_text() == "weights"
    )


def test_fields_of_a_later_release_survive_an_update(store):
    store.catalog.update("m", lambda model: model.add(version()))
    (key,) = store.objects.keys("models")
    record = json.loads(store.objects.get(key))
    record["settings"]["workers"] = 4
    store.objects.put(key, json.dumps(record).encode())
    store.catalog.update("m", lambda model: model.add(version()))
    assert json.loads(store.objects.get(key))["settings"]["workers"] == 4


def test_a_store_of_a_newer_format_is_refused_untouched(tmp_path):
    (tmp_path / "format.json").write_text('{"format": 2}')
    with pytest.raises(ServiceError, match="format 2"):
        Store(Folder(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["format.json"]


def test_a_data_file_may_be_called_model_onnx(store, tmp_path):
    graph, weights = (hold(store, tmp_path, name)[0].model for name in ("graph", "weights"))
    upload = Upload(model=graph, data={"model.onnx": weights})
    path = store.uploads.check_out_model(upload, tmp_path / "out", link=True)
    assert (path.read_text(), path.with_name("model.onnx").read_text()) == ("graph", "weights")


def test_a_damaged_plan_is_a_miss(store):
    cache = PlanCache(store.objects, refresh=False)
    cache.put("key", b"decisions")
    assert cache.get("key") == b"decisions"
    (key,) = store.objects.keys("cache")
    store.objects.put(key, store.objects.get(key)[:-1])
    assert cache.get("key") is None
