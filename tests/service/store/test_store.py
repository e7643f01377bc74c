import asyncio
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fuseline_planner.contract.plan import Plan
from fuseline_planner.contract.signature import Signature
from fuseline_service.building.builder import Builder
from fuseline_service.building.messages import DeviceInfo
from fuseline_service.errors import ServiceError
from fuseline_service.settings import Settings
from fuseline_service.store.caches import BuiltCache, PlanStore
from fuseline_service.store.data_dir import DataDir
from fuseline_service.store.folder import Folder
from fuseline_service.store.records import Model, UploadManifest, Version
from fuseline_service.store.store import Store
from tests.service.harness import adder
from tests.service.stored import contents, files_of, recipe, version

LARGE = 200_000  # bytes in a built model, beside which its record is small


@pytest.fixture
def store(tmp_path):
    return Store(Folder(tmp_path / "store"))


@pytest.fixture(scope="module")
def planned(service):
    """A real plan and signature, for built models that are never run."""
    service.upload("stored", adder(1))
    view = service.get("/models/stored")
    signature = Signature(inputs=view["inputs"], outputs=view["outputs"])
    return Plan.model_validate_json(service.http.get("/models/stored/plan").content), signature


def cache_of(store, max_bytes=1 << 40, target="here"):
    return BuiltCache(store.objects, store.holds, target, max_bytes)


def keep(store, tmp_path, content, name=None, **fields):
    upload, files = files_of(tmp_path, content)
    store.keep(upload, files)
    if name:
        store.catalog.update(name, lambda model: model.add(version(upload, **fields)))
    return upload


def build(cache, recipe, planned, tmp_path):
    shutil.rmtree(folder := tmp_path / "built", ignore_errors=True)
    folder.mkdir()
    (folder / "model.onnx").write_bytes(os.urandom(LARGE))
    return cache.put(recipe, *planned, folder, linkable=True)


def age(store):
    """Make all that is cached a minute older, since a file's time is coarse."""
    for path in store.objects.root.glob("cache/**/*"):
        os.utime(path, (path.stat().st_mtime - 60,) * 2)


def blobs(store):
    return {blob for blob in store.objects.get_all("blobs").values() if not blob.startswith(b"{")}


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
    keep(store, tmp_path, "recorded", "m"), keep(store, tmp_path, "orphan")
    with store.holds.upload(keep(store, tmp_path, "held").digest()):
        store.sweep(cache_of(store))
        assert blobs(store) == {b"recorded", b"held"}
    store.sweep(cache_of(store))
    assert blobs(store) == {b"recorded"}


def test_a_damaged_record_hides_no_other_and_costs_no_blob(store, tmp_path):
    keep(store, tmp_path, "weights", "torn")
    (key,) = store.objects.keys("models")
    store.objects.put(key, b'{"name": "to')
    keep(store, tmp_path, "other", "whole")
    store.sweep(cache_of(store))
    models, faults = store.catalog.read()
    assert ([model.name for model in models], len(faults)) == (["whole"], 1)
    assert blobs(store) == {b"weights", b"other"}


def test_fields_of_a_later_release_survive_an_update(store):
    store.catalog.update("m", lambda model: model.add(version()))
    (key,) = store.objects.keys("models")
    record = json.loads(store.objects.get(key))
    record["settings"]["color"] = 4
    store.objects.put(key, json.dumps(record).encode())
    store.catalog.update("m", lambda model: model.add(version()))
    assert json.loads(store.objects.get(key))["settings"]["color"] == 4


@pytest.mark.parametrize(
    ("stated", "words"), [('{"format": 2}', "format 2"), ('{"form', "format.json is damaged")]
)
def test_a_store_of_a_newer_or_unknown_format_is_refused_untouched(tmp_path, stated, words):
    for debris in ("store/partial/1", "store/blobs/2", "scratch/fuseline-3/4"):
        (tmp_path / debris).parent.mkdir(parents=True)
        (tmp_path / debris).write_text("may mean something to a later release")
    (tmp_path / "store/format.json").write_text(stated)
    before = contents(tmp_path)
    with pytest.raises(ServiceError, match=words):
        DataDir(tmp_path)
    assert contents(tmp_path) == before


def test_a_scratch_folder_goes_though_its_task_is_cancelled_as_it_leaves(tmp_path):
    async def use():
        async with DataDir(tmp_path).scratch():
            pass

    async def scene():
        loop, free = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, free.wait)  # so that the removal has to wait for its turn
        task = asyncio.create_task(use())
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.sleep(0)
        free.set()
        await asyncio.wait([task])

    asyncio.run(scene())
    assert not list(tmp_path.glob("scratch/*"))


def test_a_data_file_may_be_called_model_onnx(store, tmp_path):
    graph, weights = (keep(store, tmp_path, name).model for name in ("graph", "weights"))
    upload = UploadManifest(model=graph, data={"model.onnx": weights})
    path = store.uploads.check_out_model(upload, tmp_path / "out", link=True)
    assert (path.read_text(), path.with_name("model.onnx").read_text()) == ("graph", "weights")


def test_many_files_are_flushed_once_each_and_side_by_side(store, tmp_path, monkeypatch):
    upload, files = files_of(tmp_path, *map(str, range(2501)))
    flushed, two_at_once = [], threading.Barrier(2)

    def fsync(descriptor):
        flushed.append(inode := os.fstat(descriptor).st_ino)
        if inode in first_two:
            two_at_once.wait(60)

    inodes = [path.stat().st_ino for path in files.values()]
    first_two = inodes[:2]
    monkeypatch.setattr(os, "fsync", fsync)
    store.keep(upload, files)
    assert set(flushed) >= {*inodes, (store.objects.root / "blobs").stat().st_ino}
    assert len(flushed) < len(files) + 10
    assert store.check_whole(upload.digest()) == upload


def test_an_upload_may_be_laid_out_again_in_the_same_folder(store, tmp_path):
    upload = keep(store, tmp_path, "graph")
    for link in (True, True, False):
        assert store.uploads.check_out_model(upload, tmp_path, link=link).read_text() == "graph"


@pytest.mark.parametrize("linkable", [True, False])
def test_a_worker_gets_every_file_that_a_build_wrote(store, tmp_path, planned, linkable):
    files = {
        **dict.fromkeys(("model.onnx.data", "source.onnx.data"), b"the same weights"),
        **{name: name.encode() for name in ("model.onnx", "source.onnx", "kernels/a.cubin")},
        "bounds.json": b"",
    }
    (tmp_path / "built/kernels").mkdir(parents=True)
    for name, content in files.items():
        (tmp_path / "built" / name).write_bytes(content)
    cache, each, folder = cache_of(store), recipe(keep(store, tmp_path, "a")), tmp_path / "worker"
    cache.put(each, *planned, tmp_path / "built", linkable=linkable)
    assert cache.check_out(each, cache.get(each), folder)
    paths = [path for path in folder.rglob("*") if path.is_file()]
    assert {str(path.relative_to(folder)): path.read_bytes() for path in paths} == files
    assert {path.stat().st_nlink > 1 for path in paths} == {linkable}


def test_a_damaged_plan_is_a_miss(store):
    cache = PlanStore(store.objects, refresh=False)
    cache.put("key", b"decisions")
    assert cache.get("key") == b"decisions"
    (key,) = store.objects.keys("cache")
    store.objects.put(key, store.objects.get(key)[:-1])
    assert cache.get("key") is None


def test_the_least_recently_used_built_models_go_first(store, tmp_path, planned):
    cache = cache_of(store, max_bytes=2.5 * LARGE)
    recipes = [recipe(keep(store, tmp_path, name, "m", activate=False)) for name in "abc"]
    for each in recipes:
        build(cache, each, planned, tmp_path), age(store)
    assert cache.check_out(recipes[0], cache.get(recipes[0]), tmp_path / "worker")
    shutil.rmtree(tmp_path / "worker")
    store.sweep(cache)
    assert [cache.get(each) is not None for each in recipes] == [True, False, True]
    assert blobs(store) == {b"a", b"b", b"c"}


def test_the_least_recently_used_plans_go_first(store):
    plans = PlanStore(store.objects, refresh=False)
    for key in "abc":
        plans.put(key, bytes(1000)), age(store)
    plans.get("a")
    store.sweep(cache_of(store, max_bytes=2500))
    assert [plans.get(key) is not None for key in "abc"] == [True, False, True]


def test_no_limit_evicts_what_serves_or_is_being_built(store, tmp_path, planned):
    cache, outdated = cache_of(store, max_bytes=1), cache_of(store, target="an earlier release")
    default = recipe(keep(store, tmp_path, "default", "m"))
    asked, idle = (recipe(keep(store, tmp_path, name, "m", activate=False)) for name in "ab")
    arriving = recipe(keep(store, tmp_path, "arriving"))
    for each in (default, asked, idle, arriving):
        build(cache, each, planned, tmp_path)
    build(outdated, default, planned, tmp_path)
    assert cache.check_out(asked, cache.get(asked), tmp_path / "worker")
    with store.holds.upload(arriving.upload):
        store.sweep(cache)
    assert all(map(cache.get, (default, asked, arriving)))
    assert not cache.get(idle) and not outdated.get(default)
    shutil.rmtree(tmp_path / "worker")
    store.sweep(cache)
    assert [each for each in (default, asked, arriving) if cache.get(each)] == [default]


def test_a_sweep_after_a_cpu_build_spares_the_default_versions_of_the_gpu(tmp_path, planned):
    data, gpu = DataDir(tmp_path / "data"), DeviceInfo("cuda:0", "cuda", 0, "", "a GPU", "")
    builder = Builder(data, gpu, Settings(max_cache_bytes=1))
    default = recipe(keep(data.store, tmp_path, "default", "m"))
    build(builder.cache, default, planned, tmp_path)
    asyncio.run(builder.for_device(DeviceInfo("cpu", "cpu", 0, "", "a CPU", "")).sweep())
    assert builder.cache.get(default)


def test_a_built_model_goes_with_its_version_though_the_files_stay(store, tmp_path, planned):
    cache, upload = cache_of(store), keep(store, tmp_path, "weights", "m")
    other = recipe(upload, tuning="off")
    store.catalog.update("m", lambda model: model.add(Version(recipe=other, state="ready")))
    build(cache, recipe(upload), planned, tmp_path), build(cache, other, planned, tmp_path)
    store.catalog.update("m", lambda model: model.remove([2]))
    store.sweep(cache)
    assert cache.get(recipe(upload)) and not cache.get(other)


def test_a_built_model_that_a_crash_left_without_its_record_is_swept(store, tmp_path, planned):
    build(
        cache_of(store),
        recipe(keep(store, tmp_path, "weights", "m", activate=False)),
        planned,
        tmp_path,
    )
    store.objects.delete(*(key for key in store.objects.keys("cache") if key.endswith("record")))
    store.sweep(cache_of(store))
    assert not store.objects.keys("cache")


def test_a_mirror_keeps_the_files_of_built_models_alone(tmp_path, planned):
    mirror = Store(Folder(tmp_path / "mirror"), mirror=True)
    keep(mirror, tmp_path, "default", "m"), keep(mirror, tmp_path, "idle", "m", activate=False)
    built = recipe(keep(mirror, tmp_path, "built", "m", activate=False))
    build(cache_of(mirror), built, planned, tmp_path)
    mirror.sweep(cache_of(mirror))
    assert blobs(mirror) == {b"default", b"built"}
    mirror.sweep(cache_of(mirror, max_bytes=1))
    assert blobs(mirror) == {b"default"}
