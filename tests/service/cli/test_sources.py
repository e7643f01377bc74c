"""Folders and hub names, for `upload`, `plan`, `bench` and `serve --model`."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import numpy as np
import onnx
import pytest
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

from fuseline_service.cli.exports import choose_model, companions_of
from fuseline_service.cli.sources import Source
from fuseline_service.errors import ServiceError
from tests import text_models as tiny
from tests.service.command_line import fails_with, fuseline, spawned, succeeded  # noqa: F401
from tests.service.harness import adder, expect, running
from tests.text_models import Stock, export, unit

QUICK = "tuning=off"
COMMIT = "c0ffee".ljust(40, "0")


@contextmanager
def hub_of(folder):
    """Answers for org/tiny as the hub does. Gives its variables and its downloads."""
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    downloads = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition("?")[0].split("/", 5)[-1]
            status, content = 200, b""
            if self.path.startswith("/api/models/org/tiny"):
                siblings = [{"rfilename": name} for name in names]
                content = json.dumps(
                    {"id": "org/tiny", "sha": COMMIT, "siblings": siblings}
                ).encode()
            elif self.path.startswith("/org/tiny/resolve/") and name in names:
                content = (folder / name).read_bytes()
                downloads.extend([name] * (self.command == "GET"))
            else:
                status = 404
            self.send_response(status)
            self.send_header("X-Error-Code", "RepoNotFound" * (status == 404))
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cache = str(folder.parent / "hub-cache")
        address = f"http://127.0.0.1:{server.server_port}"
        yield {"HF_ENDPOINT": address, "HF_HUB_CACHE": cache, "no_proxy": "127.0.0.1"}, downloads
        server.shutdown()


def vector(service, name):
    return expect(service.http.post("/embed", json={"model": name, "inputs": "a fox"}), 200)[0]


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["model_O2.onnx", "model.onnx", "onnx/model.onnx"], "model.onnx"),
        (["onnx/model_q4.onnx", "onnx/model.onnx"], "onnx/model.onnx"),
        (["cpu/int4/model.onnx", "other.onnx"], "cpu/int4/model.onnx"),
        (["only.onnx", "config.json"], "only.onnx"),
    ],
)
def test_the_model_of_a_source(names, chosen):
    assert choose_model(names, None, "folder") == chosen


def test_a_source_with_several_models_or_none_says_what_to_do():
    with pytest.raises(ServiceError, match=r"one of a.onnx, b.onnx, as in folder\?file=a.onnx"):
        choose_model(["b.onnx", "a.onnx"], None, "folder")
    with pytest.raises(
        ServiceError, match="optimum-cli export onnx --model org/repo FOLDER"
    ) as raised:
        choose_model(["model.safetensors"], None, "hf://org/repo")
    assert "--task text-classification" in str(raised.value)
    assert "pip install 'optimum-onnx[onnxruntime]' sentence-transformers" in str(raised.value)


def test_the_nearest_companion_wins_and_weights_are_left():
    names = ["config.json", "onnx/config.json", "1_Pooling/config.json", "model.safetensors"]
    assert companions_of("onnx/model.onnx", [*names, "openvino/tokenizer.json"]) == {
        "config.json": "onnx/config.json",
        "1_Pooling/config.json": "1_Pooling/config.json",
    }


def test_a_query_holds_options():
    source = Source.parse(
        "hf://org/repo/onnx/q.onnx@v1?pooling=cls&tolerance=0.1", '{"tuning":"off"}'
    )
    assert source.options.given() == {"tuning": "off", "tolerance": 0.1, "pooling": "cls"}
    assert (source.file, source.default_name) == ("onnx/q.onnx", "repo")


def test_a_quoted_source_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = export(tmp_path / "tiny", tiny.encoder())
    assert Source.parse("~/tiny?pooling=mean").locate().model == folder / "model.onnx"


def test_a_file_stands_alone_unless_it_is_to_be_pooled(tmp_path):
    model = export(tmp_path, tiny.encoder(), name="onnx/model.onnx") / "onnx/model.onnx"
    assert Source.parse(str(model)).locate().companions == {}
    assert "tokenizer.json" in Source.parse(f"{model}?pooling=mean").locate().companions


def test_plan_and_bench_take_a_folder(fuseline, tmp_path):  # noqa: F811
    export(tmp_path / "tiny", tiny.encoder())
    assert "It can embed texts of up to 160 tokens" in succeeded(fuseline("plan", f"tiny?{QUICK}"))
    compared = succeeded(fuseline("bench", f"tiny?{QUICK}", "--shape", "input_ids=2x5", "--json"))
    assert [case["answers"] for case in json.loads(compared)["cases"]] == ["agree"]
    fails_with(fuseline("plan", "tiny?poling=mean"), "did you mean 'pooling'")
    fails_with(fuseline("plan", "org/repo"), "starts with hf://")


@pytest.mark.slow
def test_labels_are_kept_whatever_the_locale(tmp_path):
    labels = ["négatif", "好"]
    config = {"config.json": {"id2label": dict(enumerate(labels))}}
    folder = export(tmp_path / "tiny", tiny.with_head(2), config)
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    plan = succeeded(spawned("plan", f"{folder}?{QUICK}", "--json", **ascii_only))
    assert json.loads(plan)["text"]["labels"] == labels


@pytest.mark.slow
def test_a_plan_leaves_the_users_own_tokenizer_in_its_folder_alone(fuseline, tmp_path):  # noqa: F811
    export(tmp_path / "tiny", tiny.encoder())
    (tmp_path / "plain.onnx").write_bytes(adder(1))
    (tmp_path / "planned").mkdir()
    (own := tmp_path / "planned/tokenizer.json").write_text("mine")
    for source in ("tiny", "plain.onnx"):
        succeeded(fuseline("plan", f"{source}?{QUICK}", "--output", "planned"))
        assert own.read_text() == "mine"
    assert not list(own.parent.glob("text.*"))


@pytest.mark.slow
def test_a_hub_model_serves_from_the_start_and_again_with_no_network(tmp_path):
    repository = export(tmp_path / "repository", tiny.encoder(), name="onnx/model_unwanted.onnx")
    path = repository / "onnx/model.onnx"
    onnx.save(tiny.encoder(), path, save_as_external_data=True, location="model.onnx_data")
    (plain := tmp_path / "plain.onnx").write_bytes(adder(1))
    flags = ("--model", f"embedder=hf://org/tiny?{QUICK}", "--model", str(plain))
    wanted = unit(Stock(tiny.encoder())("a fox").mean(0))

    with hub_of(repository) as (variables, downloads):
        with running(tmp_path, *flags, environment=variables) as service:
            np.testing.assert_allclose(vector(service, "embedder"), wanted, atol=1e-5)
            assert service.answer("plain", {"x": [1]}) == [2]
            assert "downloading onnx/model.onnx of org/tiny" in service.log.read_text()
            url = ("--url", service.http.base_url)
            again = spawned(
                "upload", f"hf://org/tiny?{QUICK}", "--name=embedder", *url, **variables
            )
            assert "version 1 has these files and options already" in succeeded(again)
        fails_with(spawned("plan", "hf://org/other", **variables), "no model org/other")
    assert sorted(downloads) == sorted(
        ["tokenizer.json", "1_Pooling/config.json", "onnx/model.onnx", "onnx/model.onnx_data"]
    )

    # The hub's port is closed now. The store alone will do, and so will the hub's cache alone.
    (fresh := tmp_path / "fresh").mkdir()
    no_cache = variables | {"HF_HUB_CACHE": str(tmp_path / "empty")}
    for folder, environment in ((tmp_path, variables), (tmp_path, no_cache), (fresh, variables)):
        with running(folder, *flags[:2], environment=environment) as service:
            assert service.get("/models/embedder")["versions"] == [1]
            np.testing.assert_allclose(vector(service, "embedder"), wanted, atol=1e-5)


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """The hub's cache holds a part of org/tiny, and a proxy answers with a page of its own."""

    def model_info(*_, **__):
        json.loads("<html>")

    repository = tmp_path / "models--org--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    # As any program's `snapshot_download` leaves it, even for a few of the files.
    listed = {"model.safetensors": TreeCacheEntry(size=1, blob_id=COMMIT)}
    write_tree_cache(str(repository), COMMIT, listed)
    return repository / "snapshots" / COMMIT


def test_the_cache_need_not_hold_the_whole_repository(cached):
    export(cached, tiny.encoder(), name="onnx/model.onnx")
    model, companions = Source.parse("hf://org/tiny").locate()
    assert model == cached / "onnx/model.onnx" and "tokenizer.json" in companions


def test_another_cached_file_does_not_stand_in_for_the_model(cached):
    export(cached, tiny.encoder(), name="onnx/model_q4.onnx")
    with pytest.raises(ServiceError, match=r"lacks model.onnx.*hf://org/tiny/onnx/model_q4.onnx"):
        Source.parse("hf://org/tiny").locate()
    named = Source.parse("hf://org/tiny/onnx/model_q4.onnx").locate()
    assert named.model == cached / "onnx/model_q4.onnx"


@pytest.mark.slow
def test_a_changed_folder_makes_the_next_version(tmp_path):
    folder = export(tmp_path / "tiny", tiny.encoder())
    for version, mode in enumerate(("mean", "cls"), 1):
        export(folder, tiny.encoder(), {"1_Pooling/config.json": {"pooling_mode": mode}})
        with running(tmp_path, environment={"FUSELINE_MODEL": f"'{folder}?{QUICK}'"}) as service:
            assert service.get("/models/tiny")["version"] == version
            assert service.get("/models/tiny/plan")["text"]["pooling"] == [mode]


@pytest.mark.slow
def test_replicas_that_start_together_share_one_version(tmp_path):
    folder = export(tmp_path / "tiny", tiny.encoder())
    flags = ("--store", str(tmp_path / "shared"), "--model", f"{folder}?{QUICK}")
    seen = []

    def replica(name):
        (tmp_path / name).mkdir()
        with running(tmp_path / name, *flags) as service:
            seen.append((service.get("/models/tiny")["versions"], vector(service, "tiny")))

    together = [threading.Thread(target=replica, args=[name]) for name in "ab"]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in together:
            step(thread)
    replica("late")
    assert seen == [([1], seen[0][1])] * 3


def test_a_model_that_can_not_serve_ends_the_service(tmp_path):
    folder = export(tmp_path / "tiny", tiny.encoder(), {"tokenizer.json": b"{"})
    flags = ("--port", "0", "--device", "cpu", "--data-dir", tmp_path / "data", "--model", folder)
    fails_with(
        spawned("serve", *flags), "--model tiny can't be served", "'tokenizer.json' is damaged"
    )
