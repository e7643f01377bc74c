"""The shared store's classes, on a folder and on a real S3 server."""

import asyncio
import fcntl
import os
import shutil
import threading
import time
import tracemalloc
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fuseline_service.errors import ServiceError
from fuseline_service.store.data_dir import DataDir
from fuseline_service.store.deposits import prefix_of
from fuseline_service.store.location import Location
from fuseline_service.store.records import UploadManifest, digest_of
from tests.deploy.programs import free_ports
from tests.service.s3 import BUCKET, credentials, seaweed
from tests.service.stored import contents, files_of, version


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with seaweed(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def use(monkeypatch):
    def use(environment):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)

    return use


@pytest.fixture(params=["folder", pytest.param("bucket", marks=pytest.mark.slow)])
def url(request, tmp_path, use):
    if request.param == "folder":
        return str(tmp_path / "shared")
    use(request.getfixturevalue("s3").environment)
    return f"s3://{BUCKET}/{uuid.uuid4().hex}/below"


class Replica:
    """Takes the steps of an upload one at a time, so that a test can come between them."""

    def __init__(self, folder, url):
        self.folder, self.data = folder, DataDir(folder, url)
        self.shared, self.objects = self.data.shared, Location.parse(url, folder).open("test")

    @contextmanager
    def sending(self, name, *texts):
        """Gives the last step, which adds the version."""
        upload, files = files_of(self.folder, *texts)
        self.data.store.keep(upload, files)
        with self.shared.deposits.new() as deposit:
            self.shared.deposits.claim(name, deposit)
            self.shared.transfers.send(upload.digest(), prefix_of(name, deposit))
            yield lambda: self.change(name, lambda m: m.add(version(upload, deposit=deposit)))

    def upload(self, name, *texts):
        with self.sending(name, *texts) as add:
            return add()

    def change(self, name, change):
        return self.shared.catalog.update(name, change)[1]

    def fetch(self, name, number):
        """The model file's bytes."""
        digest = self.change(name, lambda model: model.versions[number].recipe.upload)
        (scratch := self.folder / uuid.uuid4().hex).mkdir()
        self.shared.transfers.fetch(digest, scratch)
        upload = self.data.store.check_whole(digest)
        return self.data.store.uploads.paths(upload)[upload.model].read_bytes()

    def sweep(self, name):
        asyncio.run(self.shared.sweep(name))


@pytest.fixture
def replica(tmp_path, url):
    return lambda: Replica(tmp_path / uuid.uuid4().hex, url)


def test_uploads_to_one_name_at_once_get_distinct_versions_with_their_own_files(replica):
    replicas, reader = [replica() for _ in range(4)], replica()

    def upload(index):
        texts = [f"{index}-{turn}" for turn in range(2)]
        return [(replicas[index].upload("m", text), text.encode()) for text in texts]

    with ThreadPoolExecutor(4) as pool:
        given = sorted(pair for pairs in pool.map(upload, range(4)) for pair in pairs)
    assert given == [(number, reader.fetch("m", number)) for number in range(1, 9)]


def test_a_sweep_spares_an_upload_of_the_very_files_that_were_just_deleted(replica):
    one, other = replica(), replica()
    one.upload("m", "graph", "weights")
    with other.sending("m", "graph", "weights") as add:
        one.change("m", lambda model: model.remove([1]))
        one.sweep("m")
        assert add() == 2
    one.sweep("m")
    assert replica().fetch("m", 2) == b"graph"
    assert len(one.objects.keys("uploads")) == 3
    one.change("m", lambda model: model.remove([2]))
    one.sweep("m")
    assert not one.objects.keys("uploads")


@pytest.mark.parametrize("step", ["keys", "delete"])
def test_a_sweep_that_stalls_at_any_step_costs_no_later_upload_a_file(replica, monkeypatch, step):
    one, other = replica(), replica()
    one.upload("m", "graph")
    one.change("m", lambda model: model.remove([1]))
    kind = type(one.objects)
    honest = getattr(kind, step)

    def stalled(*arguments):
        monkeypatch.setattr(kind, step, honest)
        other.upload("m", "graph")
        return honest(*arguments)

    monkeypatch.setattr(kind, step, stalled)
    one.sweep("m")
    assert replica().fetch("m", 2) == b"graph"


def test_an_upload_that_was_given_up_for_dead_is_refused_and_not_acknowledged(replica, monkeypatch):
    slow, other = replica(), replica()
    with slow.sending("m", "graph") as add:
        in_two_days = time.time() + 48 * 3600
        with monkeypatch.context() as clock:
            clock.setattr(time, "time", lambda: in_two_days)
            other.sweep("m")
        assert not other.objects.keys("uploads")
        with pytest.raises(ServiceError, match="send it again"):
            add()
    assert not other.change("m", lambda model: model.versions)


def test_a_replica_that_starts_again_sweeps_what_it_was_sending(replica, tmp_path, url):
    killed, other = replica(), replica()
    with killed.sending("m", "graph"):
        other.sweep("m"), killed.sweep("m")
        assert other.objects.keys("uploads")
        Replica(shutil.copytree(killed.folder, tmp_path / "again"), url).sweep("m")
        assert not other.objects.keys("uploads")


def test_a_write_that_is_repeated_because_its_answer_was_lost_adds_one_version(replica):
    with replica().sending("m", "graph") as add:
        assert (add(), add()) == (1, 1)


@pytest.mark.parametrize("fault", ["damaged", "missing"])
def test_a_record_that_cannot_be_read_costs_no_file(replica, fault):
    one = replica()
    one.upload("m", "graph")
    ((key, record),) = one.objects.get_all("models").items()
    one.objects.put(key, record[:9]) if fault == "damaged" else one.objects.delete(key)
    one.sweep("m")
    one.objects.put(key, record)
    assert replica().fetch("m", 1) == b"graph"


def test_a_damaged_file_is_reported_unless_another_version_has_it_whole(replica):
    one = replica()
    one.upload("m", "graph")
    (key,) = (key for key in one.objects.keys("uploads") if key.endswith(digest_of(b"graph")))
    one.objects.put(key, b"grape")
    with pytest.raises(ServiceError, match="damaged; upload the model again"):
        replica().fetch("m", 1)
    one.upload("twin", "graph")
    assert replica().fetch("m", 1) == b"graph"


def test_a_large_file_goes_there_and_back_in_little_memory(replica, tmp_path):
    one, other = replica(), replica()
    with (path := tmp_path / "large").open("wb") as file:
        file.writelines(os.urandom(1 << 20) for _ in range(40))
    upload = UploadManifest(model=digest_of(path))
    one.data.store.keep(upload, {upload.model: path})
    one.change("m", lambda model: model.add(version(upload)))
    tracemalloc.start()
    one.shared.transfers.send(upload.digest(), prefix_of("m", None))
    other.shared.transfers.fetch(upload.digest(), other.folder / "scratch")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert other.data.store.check_whole(upload.digest()) == upload
    assert peak < 10 << 20


def test_a_data_directorys_store_can_be_copied_to_the_shared_one(replica, tmp_path):
    alone, one = DataDir(tmp_path / "alone").store, replica()
    for text in ("old", "new"):
        upload, files = files_of(tmp_path, text)
        alone.keep(upload, files)
        alone.catalog.update("m", lambda model, upload=upload: model.add(version(upload)))
    for key, content in (alone.objects.get_all("models") | alone.objects.get_all("blobs")).items():
        one.objects.put(key, content)
    one.change("m", lambda model: model.remove([1]))
    one.sweep("m")
    assert replica().fetch("m", 2) == b"new"
    assert b"old" not in one.objects.get_all("blobs").values()


def test_a_shared_store_of_a_newer_format_is_refused_untouched(tmp_path, url):
    objects = Location.parse(url, tmp_path / "data").open("test")
    objects.put("format.json", b'{"format": 2}')
    with pytest.raises(ServiceError, match="format 2"):
        DataDir(tmp_path / "data", url)
    assert objects.keys("") == ["format.json"]


@pytest.mark.parametrize("key", ["resnet/1/model.onnx", "models/resnet/config.pbtxt", "notes.txt"])
def test_a_place_that_holds_other_things_is_refused_untouched(tmp_path, url, key):
    objects = Location.parse(url, tmp_path / "data").open("test")
    objects.put(key, b"theirs")
    before = objects.top_level()
    with pytest.raises(ServiceError, match=f"other files, such as '{key.split('/')[0]}'"):
        DataDir(tmp_path / "data", url)
    assert (objects.keys(""), objects.top_level()) == ([key], before)


def test_another_programs_format_file_does_not_make_a_folder_a_store(tmp_path):
    (theirs := tmp_path / "theirs").mkdir()
    (theirs / "format.json").write_text('{"indent": 2}')
    before = contents(theirs)
    with pytest.raises(ServiceError, match="another program's"):
        DataDir(tmp_path / "data", str(theirs))
    assert contents(theirs) == before


def test_a_new_volume_becomes_a_store_which_then_restores_its_reserve(tmp_path):
    for name in ("lost+found", ".snapshot"):
        (tmp_path / "volume" / name).mkdir(parents=True)
    shared = DataDir(tmp_path / "data", str(tmp_path / "volume")).shared
    whole = (reserve := tmp_path / "volume/reserve").stat().st_size
    os.truncate(reserve, 10)
    asyncio.run(shared.check())
    assert reserve.stat().st_size == whole > 10


def test_a_folder_that_is_no_longer_mounted_is_down_and_not_empty(tmp_path):
    shared = DataDir(tmp_path / "data", str(mount := tmp_path / "mount")).shared
    mount.rename(tmp_path / "away"), mount.mkdir()
    with pytest.raises(ServiceError) as refusal:
        asyncio.run(shared.run(shared.catalog.update, "m", lambda model: model.add(version())))
    assert (refusal.value.code, list(mount.iterdir())) == ("store_unavailable", [])
    assert str(tmp_path) not in str(refusal.value)
    (tmp_path / "away").rename(mount)
    assert asyncio.run(shared.run(shared.catalog.read)) == ([], [])


def test_a_data_directory_keeps_its_own_models_while_it_mirrors_a_shared_store(tmp_path):
    DataDir(tmp_path / "first").store.keep(*files_of(tmp_path, "mine"))
    before = contents(shutil.copytree(tmp_path / "first", tmp_path / "data") / "store")
    Replica(tmp_path / "data", f"file://{tmp_path}/shared").upload("m", "theirs")
    assert contents(tmp_path / "data/store") == before
    assert (tmp_path / "shared/format.json").exists()


def test_a_folder_whose_locks_do_nothing_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with pytest.raises(ServiceError, match="ignores conditional writes or locks"):
        DataDir(tmp_path / "data", str(tmp_path / "shared"))


@pytest.mark.parametrize(
    ("obeyed", "otherwise", "words"),
    [
        ("If-Match", 200, "ignores conditional writes"),
        ("If-None-Match", 200, "ignores conditional writes"),
        ("If-Match", 404, "no such bucket"),
    ],
)
def test_a_server_that_ignores_a_condition_or_lacks_the_bucket_is_refused(
    tmp_path, use, obeyed, otherwise, words
):
    class Careless(BaseHTTPRequestHandler):
        def do_GET(self):
            if "list-type" in self.path:
                self.answer(200, b"<ListBucketResult/>")
            else:
                self.answer(404)

        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(412 if obeyed in self.headers else otherwise)

        def answer(self, status, body=b""):
            self.send_response(status)
            self.send_header("ETag", f'"{uuid.uuid4().hex}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Careless) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        use(credentials(server.server_port))
        with pytest.raises(ServiceError, match=words):
            DataDir(tmp_path, "s3://bucket")
        server.shutdown()


def test_a_server_that_is_down_does_not_stop_the_start(tmp_path, use):
    use(credentials(*free_ports(1)))
    assert DataDir(tmp_path, "s3://bucket/prefix").shared.outage.code == "store_unavailable"


@pytest.mark.slow
def test_wrong_credentials_stop_the_start(tmp_path, use, s3):
    use(s3.environment | {"AWS_SECRET_ACCESS_KEY": "mistyped"})
    with pytest.raises(ServiceError, match="refuses the credentials; check the AWS_"):
        DataDir(tmp_path, f"s3://{BUCKET}")


@pytest.mark.parametrize("text", ["gs://bucket", "s3://", "s3:/bucket", "https://host/bucket", "."])
def test_a_store_that_is_neither_a_bucket_nor_another_folder_is_refused(
    text, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ServiceError, match="--store can't be used"):
        DataDir(tmp_path, text)
