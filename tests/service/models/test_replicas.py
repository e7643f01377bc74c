"""Services that share a store."""

import glob
import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import httpx
import numpy as np
import psutil
import pytest

from examples.local_service import LocalService
from fuseline_service.store.records import digest_of
from tests.deploy.programs import free_ports, started
from tests.service.harness import (
    Service,
    adder,
    encoder,
    ended,
    error_against_source,
    eventually,
    expect,
    parse,
    paused,
    refused,
    running,
    tokens,
)
from tests.service.s3 import BUCKET, seaweed
from tests.service.stored import children_in

pytestmark = pytest.mark.slow

# Its two axes called n may in truth differ, which only the source model takes.
LOOSE = parse("""
    g (float[n, 8] a, float[n, 8] b) => (float[n, 8] y) { s = Add(a, b)  y = Relu(s) }
""")
BROADCAST = {"a": np.ones((3, 8), np.float32), "b": np.ones((1, 8), np.float32)}


def replica(folder, store, *flags, **environment):
    folder.mkdir(exist_ok=True)
    return running(folder, "--store", str(store), *flags, environment=environment)


def served(service, name):
    """The version that answers, and the amount that it adds; None if there is no answer."""
    response = service.infer(name, {"x": [0]})
    if response.is_success:
        return response.json()["version"], *response.json()["outputs"]["y"]["data"]
    return None


def view(service, name, **query):
    return service.http.get(f"/models/{name}", params=query).json()


def build_of(service):
    return eventually(lambda: children_in(service, "build_process")).pop()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("replicas")


@pytest.fixture(scope="module")
def pair(folder):
    with (
        replica(folder / "a", folder / "shared") as a,
        replica(folder / "b", folder / "shared") as b,
    ):
        yield a, b


@pytest.fixture
def delete_afterwards(pair):
    """So that a replica that a later test starts has nothing else to build."""
    yield
    for model in pair[0].get("/models")["models"]:
        expect(pair[0].http.delete(f"/models/{model['name']}"), 204)


@pytest.mark.usefixtures("delete_afterwards")
def test_like_hardware_takes_the_plan_and_other_hardware_makes_its_own(pair, folder):
    a, b = pair
    model, inputs = encoder(), tokens([5, 3])
    assert not a.serve("encoder", model)["plan_cached"]
    with replica(folder / "other", folder / "shared", "--threads", "2") as other:
        for service, hit in ((b, True), (other, False)):
            eventually(lambda service=service: view(service, "encoder").get("state") == "ready")
            assert view(service, "encoder")["plan_cached"] == hit
            assert error_against_source(service.answer("encoder", inputs), model, inputs) < 1e-4
    assert len(list(folder.glob("shared/uploads/*/*/plan-*"))) == 2


def test_a_version_serves_until_the_next_is_warm_and_changes_and_deletes_spread(pair, folder):
    a, b = pair
    a.serve("m", adder(1))
    eventually(lambda: served(b, "m"))
    a.serve("m", adder(2))
    with paused(build_of(b)):
        assert view(b, "m")["versions"] == [1, 2]
        expect(b.http.patch("/models/m", json={"max_queue": 7}), 200)
        eventually(lambda: view(a, "m")["max_queue"] == 7)
        assert (served(a, "m"), served(b, "m")) == ((2, 2), (1, 1))
    eventually(lambda: served(b, "m") == (2, 2))

    expect(b.http.post("/models/m/replan"), 201)
    eventually(lambda: served(a, "m") == (3, 2))
    assert view(a, "m")["plan_cached"]

    expect(b.http.post("/v2/repository/models/m/unload"), 200)
    eventually(lambda: view(a, "m")["state"] == "unloaded" and not a.children())

    # The other has not heard of the delete yet, and must not take this upload for a repeat.
    expect(a.http.delete("/models/m"), 204)
    assert b.serve("m", adder(2))["version"] == 4
    expect(a.http.delete("/models/m"), 204)
    eventually(lambda: view(b, "m").get("code") == "model_not_found")
    eventually(lambda: not (a.children() or b.children()))
    kept = ("shared/uploads/*", "[ab]/data/mirror/*/blobs/*", "[ab]/data/mirror/*/cache/built/*")
    # Path.glob would raise if a sweep removed a folder while it looked.
    eventually(lambda: not any(glob.glob(pattern, root_dir=folder) for pattern in kept))  # noqa: PTH207


@pytest.mark.usefixtures("delete_afterwards")
def test_a_replica_follows_a_number_that_now_means_other_files_once_they_are_mended(pair, folder):
    a, b = pair
    a.serve("reborn", adder(1))
    eventually(lambda: served(b, "reborn"))
    with paused(psutil.Process(b.process.pid)):
        (record,) = (p for p in folder.glob("shared/models/*") if "reborn" in p.read_text())
        record.unlink()  # as restoring an earlier backup would
        assert a.serve("reborn", adder(5))["version"] == 1
        (blob,) = folder.glob(f"shared/uploads/*/*/{digest_of(adder(5))}")
        blob.write_bytes(adder(6))
    eventually(lambda: "damaged" in view(b, "reborn").get("error", ""))
    expect(a.upload("reborn", adder(5)), 200)
    assert eventually(lambda: served(b, "reborn")) == (1, 5)


@pytest.mark.usefixtures("delete_afterwards")
def test_a_build_that_fails_on_one_replica_alone_stays_its_own_failure(pair, folder):
    a, b = pair
    a.serve("picky", adder(1))
    with replica(folder / "weak", folder / "shared"):
        pass
    with replica(folder / "weak", folder / "shared", FUSELINE_MAX_BUILD_BYTES="1") as weak:
        a.serve("picky", adder(2))
        eventually(lambda: view(weak, "picky", version=2).get("state") == "failed")
        assert "FUSELINE_MAX_BUILD_BYTES" in view(weak, "picky", version=2)["error"]
        assert served(weak, "picky") == (1, 1)
        eventually(lambda: served(b, "picky") == (2, 2))
        assert view(a, "picky")["state"] == "ready"


@pytest.mark.usefixtures("delete_afterwards")
def test_another_replica_finishes_the_build_of_one_that_died(pair, folder):
    with replica(folder / "doomed", folder / "shared") as doomed:
        expect(doomed.upload("orphan", adder(3), wait=False), 202)
        with paused(build := build_of(doomed)):
            (record,) = (p for p in folder.glob("shared/models/*") if "orphan" in p.read_text())
            eventually(lambda: '"heartbeat":0' not in record.read_text())
            assert [view(each, "orphan")["state"] for each in pair] == ["building"] * 2
            assert not any(children_in(each, "build_process") for each in pair)
            doomed.process.kill(), build.kill()
    eventually(lambda: [served(each, "orphan") for each in pair] == [(1, 3)] * 2)
    assert sum(each.log.read_text().count("taking over") for each in pair) == 1


def test_a_replica_that_never_saw_the_store_is_not_ready_until_it_answers(tmp_path):
    """Its disk fails every read, for which a link to itself stands."""
    (store := tmp_path / "shared").mkdir()
    (store / "format.json").symlink_to("format.json")
    honest, answers = httpx.Client.get, []

    def watching(client, path):  # the harness waits for /readyz
        if not answers:
            answers.extend([honest(client, path), honest(client, "/models/m")])
            expect(honest(client, "/healthz"), 200)
            (store / "format.json").unlink()
        return honest(client, path)

    with ExitStack() as stack:
        with patch.object(httpx.Client, "get", watching):
            service = stack.enter_context(replica(tmp_path / "new", store))
        refused(service.http.get("/models/m"), 404, "model_not_found")
    for answer in answers:
        refused(answer, 503, "store_unavailable")


@contextmanager
def nginx(folder, *replicas):
    """A balancer that tries the next replica when one fails, as an ingress does."""
    (port,) = free_ports(1)
    servers = " ".join(f"server 127.0.0.1:{each.http.base_url.port};" for each in replicas)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (config := folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {folder}/nginx.pid; events {{}}
        http {{
            access_log off; {" ".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)}
            upstream replicas {{ {servers} }}
            server {{
                listen 127.0.0.1:{port}; client_max_body_size 0;
                location / {{
                    proxy_pass http://replicas; proxy_read_timeout 600s;
                    proxy_next_upstream error non_idempotent;
                }}
            }}
        }}
    """)
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    assert program, "nginx is missing: apt-get install nginx-light"
    command, log = [program, "-p", folder, "-c", config, "-e", "stderr"], folder / "nginx.log"
    with (
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
        started(command, log, client, "/readyz") as process,
    ):
        yield Service(LocalService(client, process, log), folder)


@contextmanager
def load_on(service, name, amounts):
    """Clients that take no error and no wrong answer. `amounts` gives what each version adds."""
    done, answered = threading.Event(), []

    def client(own):
        for turn in itertools.count():
            body = expect(service.infer(name, {"x": [turn] * own}), 200)
            answered.append((body["version"], {y - turn for y in body["outputs"]["y"]["data"]}))
            assert body["outputs"]["y"]["shape"] == [own]
            if done.wait(0.05):
                return

    def goes_on():
        count = len(answered)
        eventually(lambda: len(answered) > count + 10 or any(each.done() for each in clients))

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(client, own) for own in (1, 5, 50)]
        try:
            goes_on()
            yield
            goes_on()
        finally:
            done.set()
    for each in clients:
        each.result()
    assert all(added == {amounts[number]} for number, added in answered)


def test_replicas_behind_nginx_on_s3_outlast_a_kill_and_an_outage(tmp_path):
    with ExitStack() as stack:
        (tmp_path / "s3").mkdir()
        s3 = stack.enter_context(seaweed(tmp_path / "s3"))

        def start(name):
            url = f"s3://{BUCKET}/fleet"
            return stack.enter_context(replica(tmp_path / name, url, **s3.environment))

        a, b = start("a"), start("b")
        front = stack.enter_context(nginx(tmp_path, a, b))
        amounts = {a.serve("m", adder(10))["version"]: 10}
        eventually(lambda: served(a, "m") == served(b, "m") == (1, 10))
        assert view(b, "m")["plan_cached"]

        with load_on(front, "m", amounts), ThreadPoolExecutor(2) as pool:
            racing = {n: pool.submit(each.serve, "m", adder(n)) for each, n in ((a, 20), (b, 30))}
            amounts |= {upload.result()["version"]: amount for amount, upload in racing.items()}
            assert sorted(amounts) == [1, 2, 3]
            a.serve("loose", LOOSE)
            a.process.kill()  # the moment that it has acknowledged
            shutil.rmtree(a.data, ignore_errors=True)
            eventually(lambda: served(front, "m") == (3, amounts[3]))
        for number, amount in amounts.items():
            assert front.answer("m", {"x": [0]}, version=number) == [amount]
        eventually(lambda: view(b, "loose").get("state") == "ready")
        assert b.answer("loose", dict.fromkeys("ab", BROADCAST["a"])).tolist() == [[2] * 8] * 3

        with paused(s3.process):
            with load_on(front, "m", amounts):
                refused(front.upload("m", adder(40)), 503, "store_unavailable")
                refused(front.http.delete("/models/m"), 503, "store_unavailable")
                expect(front.http.get("/readyz"), 200)
            workers = b.children()
            for worker in workers:
                worker.kill()
            eventually(lambda: all(map(ended, workers)))
            eventually(lambda: served(b, "m") == (3, amounts[3]))
            assert eventually(lambda: b.infer("loose", BROADCAST).is_success)
            assert b.metric("fuseline_runtime_fallbacks_total", model="loose") == 1
            b.process.terminate(), b.process.wait(90)
            b = start("b")
            assert served(b, "m") == (3, amounts[3])
        eventually(lambda: b.http.delete("/models/loose").is_success)
        assert b.serve("m", adder(40))["version"] == 4
        expect(b.http.delete("/models/m"), 204)
        eventually(lambda: not s3.bucket.list("fleet/uploads").collect())
