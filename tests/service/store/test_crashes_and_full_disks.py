"""What is left of the store when the service is killed, or its disk fills up."""

import errno
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fuseline_service.store.caches import BuiltCache
from fuseline_service.store.data_dir import DataDir
from tests.deploy.programs import output
from tests.service.harness import ROOT, adder, ended, eventually, expect, paused, refused, running
from tests.service.stored import children_in

pytestmark = pytest.mark.slow


def test_a_kill_at_any_step_of_an_upload_or_a_delete_leaves_whole_versions_alone(tmp_path):
    command = (sys.executable, "-P", str(ROOT / "tests/service/snapshots.py"))
    models, steps = {1: adder(1), 2: adder(2)}, []
    with running(tmp_path, command=command) as service:
        for model in models.values():
            service.serve("m", model, samples=['{"x": [0]}'])
            steps.append(len(list(tmp_path.glob("snapshots/*"))))
        expect(service.http.delete("/models/m?version=1"), 204)
    history = []
    for snapshot in sorted(tmp_path.glob("snapshots/*")):
        store = DataDir(snapshot).store
        store.sweep(BuiltCache(store.objects, store.holds, "any", 1 << 40))
        records, faults = store.catalog.read()
        versions, used = records[0].versions if records else {}, set()
        for number, version in versions.items():
            upload = store.check_whole(version.recipe.upload)
            assert store.uploads.paths(upload)[upload.model].read_bytes() == models[number]
            used |= {version.recipe.upload, *upload.blobs()}
        assert {key.split("/")[1] for key in store.objects.keys("blobs")} == used
        assert {key.split("/")[2] for key in store.objects.keys("cache/built")} <= used
        assert not faults and not store.objects.keys("partial")
        history.append(sorted(versions))
    assert history == sorted(history) and history[-1] == [2]
    assert 1 in history[steps[0]] and 2 in history[steps[1]]


def test_a_kill_during_uploads_leaves_no_child_and_no_debris(tmp_path):
    """One upload is still arriving, and another has been built and is loading."""
    with running(tmp_path) as service, ThreadPoolExecutor(1) as pool:
        service.serve("m", adder(1))
        stored, workers = service.stored(), service.children()
        built = set(service.data.glob("store/cache/built/*"))
        with service.half_done("/models?name=m", bytes(2 << 20), 4 << 20):
            eventually(lambda: any(service.data.glob("scratch/*/0")))
            pool.submit(service.upload, "m", adder(2))
            with paused(eventually(lambda: children_in(service, "worker_process") - workers).pop()):
                children = service.children()
                service.process.kill()
        eventually(lambda: all(map(ended, children)))
    debris = set(service.data.glob("scratch/*"))
    with running(tmp_path) as service:
        assert debris and not any(path.exists() for path in debris)
        assert service.stored() == stored
        assert set(service.data.glob("store/cache/built/*")) == built
        assert service.answer("m", {"x": [0]}) == [1]


def test_a_full_disk_refuses_uploads_loses_nothing_and_is_freed_by_a_delete(tmp_path):
    """On a small file system that only the service sees."""
    output("unshare", "-Urm", "true")
    mount = 'mkdir data && mount -t tmpfs -o size=8m none data && exec "$@"'
    command = ("unshare", "-Urm", "sh", "-c", mount, "-", sys.executable, "-m", "fuseline_service")
    with running(tmp_path, command=command) as service:
        service.data = Path(f"/proc/{service.process.pid}/root{service.data}")
        service.serve("kept", adder(1))
        service.serve("large", adder(2), samples=['{"x": [0]}' + " " * 2_000_000])
        stored = service.stored()
        with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC):
            (filler := service.data / "filler").write_bytes(bytes(8 << 20))
        for pages in (0, 1, 1, 1):  # each takes the upload a step further
            with filler.open("ab") as file:
                file.truncate(filler.stat().st_size - pages * 4096)
            refused(service.upload("kept", adder(3)), 503, "disk_full")
            assert service.stored() == stored
            assert service.answer("kept", {"x": [0]}) == [1]

        def fill():
            with pytest.raises(OSError), filler.open("ab") as file:
                file.write(bytes(8 << 20))

        whole = (reserve := service.data / "store/reserve").stat().st_size
        fill()
        refused(service.http.patch("/models/kept", json={"max_queue": 9}), 503, "disk_full")
        assert reserve.stat().st_size == whole
        fill()
        expect(service.http.delete("/models/large"), 204)
        assert reserve.stat().st_size == whole
        reserve.unlink()
        eventually(lambda: reserve.exists() and reserve.stat().st_size == whole)
        assert service.serve("kept", adder(3))["version"] == 2
        assert not any(service.data.glob("store/partial/*"))
