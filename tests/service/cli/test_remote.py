"""`upload`, `models` and `delete`: against a service with keys, and servers that are none."""

# ruff: noqa: F811 (a fixture is imported, and then named as an argument)

import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from fuseline_service.cli.data_files import data_files
from tests.service.command_line import (
    HOSTILE,
    HOSTILE_AS_TEXT,
    fails_with,
    fuseline,  # noqa: F401
    on_a_terminal,
    rows,
    succeeded,
)
from tests.service.harness import COUNTER, FOR_EVER, UNTUNED, adder, parse, running

ADMIN, READER = "the-admin-key-of-these-tests", "the-infer-key-of-these-tests"
QUICKLY = "--options", json.dumps(UNTUNED)
REMOTE = [("models",), ("delete", "any"), ("upload", "encoder.onnx")]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    keys = "--admin-key", ADMIN, "--infer-key", READER
    with running(tmp_path_factory.mktemp("guarded"), *keys) as service:
        service.http.headers["Authorization"] = f"Bearer {ADMIN}"
        yield service


@pytest.fixture
def admin(fuseline, guarded, monkeypatch):
    monkeypatch.setenv("FUSELINE_URL", str(guarded.http.base_url))
    monkeypatch.setenv("FUSELINE_ADMIN_KEY", ADMIN)
    return fuseline


@contextmanager
def other_server(status, body, **headers):
    """Gives everyone one answer. Yields its address, and the methods that it was asked by."""
    methods = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            methods.append(self.command)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body.encode())

        do_GET = do_POST = do_DELETE = answer

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", methods
        finally:
            server.shutdown()


def kept_in(location, name="w"):
    tensor = onnx.TensorProto(name=name, data_type=onnx.TensorProto.FLOAT, dims=[2])
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    return tensor


def summing(*locations):
    """Adds to its input the two floats in each file."""
    weights = [kept_in(location, f"w{n}") for n, location in enumerate(locations)]
    names = ", ".join(weight.name for weight in weights)
    model = onnx.load_from_string(
        parse(f"g (float[2] x) => (float[2] y) {{ y = Sum(x, {names}) }}")
    )
    model.graph.initializer.extend(weights)
    return model.SerializeToString()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


def in_the_hubs_cache():
    """A model that adds [11, 22]. One data file is in the blobs that all repositories share."""
    repository = Path("hub/models--us--summer")
    snapshot = repository / "snapshots/0123/onnx"
    odd = 'weights/é; "1".bin'
    model = write(repository / "blobs/a", summing("./plain.bin", odd))
    link(snapshot / "plain.bin", write(repository / "blobs/b", np.float32([1, 2]).tobytes()))
    shared = write(Path("hub/blobs/c0/c0ffee"), np.float32([10, 20]).tobytes())
    link(snapshot / odd, link(repository / "blobs/c", shared))
    return link(snapshot / "summer.onnx", model)


def names(service):
    return [model["name"] for model in service.get("/models")["models"]]


def test_a_model_goes_from_the_hubs_cache_to_the_service_and_is_listed_and_deleted(admin, guarded):
    model = in_the_hubs_cache()
    result = admin("upload", model, *QUICKLY, "--json")
    first = json.loads(succeeded(result))
    assert (first, result.stderr) == (guarded.get("/models/summer"), "")
    assert guarded.answer("summer", {"x": [100, 200]}).tolist() == [111, 222]
    again = succeeded(admin("upload", model, *QUICKLY))
    assert "Verified: the whole model" in again
    assert "summer version 1 has these files and options already" in again

    write(Path("pointer.onnx"), b"version https://git-lfs.github.com/spec/v1")
    blobs = set(guarded.data.glob("store/blobs/*"))
    fails_with(admin("upload", "pointer.onnx", "--name", "summer"), "Git LFS", "was removed")
    assert guarded.get("/models/summer") == first
    assert set(guarded.data.glob("store/blobs/*")) == blobs

    assert json.loads(succeeded(admin("models", "--json"))) == guarded.get("/models")
    assert ["summer", "1", "ready", "cpu"] in [row[:4] for row in rows(succeeded(admin("models")))]
    fails_with(admin("delete", "summer", "--version", 7), "no version 7", status=6)
    assert succeeded(admin("delete", "summer")) == "Deleted summer version 1\n"
    fails_with(admin("delete", "summer"), "no model 'summer'", status=6)


@pytest.mark.slow
def test_plan_reads_a_model_from_the_hubs_cache_too(fuseline):
    assert "Verified: the whole model" in succeeded(fuseline("plan", in_the_hubs_cache()))


def test_delete_takes_one_version_alone(admin, guarded):
    for amount in (1, 2):
        guarded.upload("twice", adder(amount), wait=False)
    told = succeeded(admin("delete", "twice", "--version", 1, "--json"))
    assert json.loads(told) == {"name": "twice", "deleted": [1]}
    assert guarded.get("/models/twice")["versions"] == [2]
    succeeded(admin("delete", "twice"))


@pytest.mark.slow
@pytest.mark.usefixtures("admin")
def test_upload_shows_its_progress_on_a_terminal_and_ctrl_c_takes_it_back(guarded):
    write(Path("counter.onnx"), COUNTER)
    write(Path("endless.json"), json.dumps(FOR_EVER).encode())
    with on_a_terminal("upload", "counter.onnx", "--sample", "endless.json") as terminal:
        terminal.wait_for("running the source")
        assert "counter" in names(guarded)
        status, shown = terminal.press_ctrl_c()
    assert status == 130
    assert "100%" in shown
    assert shown.endswith("error: interrupted; the upload was removed\r\n")
    assert "counter" not in names(guarded)


def test_data_files_are_found_wherever_their_tensors_sit(tmp_path):
    model = onnx.ModelProto()
    model.graph.initializer.append(kept_in("initializer"))
    model.graph.sparse_initializer.add(values=kept_in("sparse"))
    node = model.graph.node.add()
    node.attribute.add(t=kept_in("attribute"))
    node.attribute.add(tensors=[kept_in("list")])
    node.attribute.add().g.node.add().attribute.add().g.initializer.append(kept_in("sub/graph"))
    function = model.functions.add()
    function.node.add().attribute.add(t=kept_in("function"))
    function.attribute_proto.add(t=kept_in("default"))
    places = ["initializer", "sparse", "attribute", "list", "sub/graph", "function", "default"]
    files = {place: write(tmp_path / place, b"") for place in places}
    write(tmp_path / "bystander", b"")
    assert data_files(write(tmp_path / "model.onnx", model.SerializeToString())) == files


@pytest.mark.parametrize(
    "location", ["../private", "{outside}/private", "sub/../../private", "link", "door/private"]
)
def test_a_file_outside_the_models_folder_is_never_sent(fuseline, tmp_path, location):
    private = write(tmp_path / "private", bytes(8))
    link(tmp_path / "model/link", private)
    link(tmp_path / "model/door", tmp_path)
    model = write(tmp_path / "model/model.onnx", summing(location.format(outside=tmp_path)))
    with other_server(200, '{"models": []}') as (url, methods):
        fails_with(fuseline("upload", model, "--url", url), "outside its folder")
    assert methods == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["upload", "lonely.onnx"], "absent.bin, which is missing"),
        (["upload", "encoder.onnx", "--sample", "absent.npz"], "no file absent.npz"),
        (["upload", "encoder.onnx", "--name", "two words"], "can't name a model"),
        (["upload", "encoder.onnx", "--options", '{"tunin": 1}'], "did you mean 'tuning'"),
        (["delete", "other?version=1"], "can't name a model"),
        (["models", "--key", "two\nlines"], "line break"),
        (["models", "--url", "ftp://127.0.0.1"], "not a valid address"),
        (["models", "--url", "http://127.0.0.1:eighty"], "not a valid address"),
        (["models", "--url", "http://"], "not a valid address"),
    ],
)
def test_a_mistake_is_found_before_the_service_is_asked(fuseline, arguments, words):
    write(Path("lonely.onnx"), summing("absent.bin"))
    fails_with(fuseline(*arguments), words)


def test_a_key_comes_from_the_flag_or_from_either_variable(admin):
    nobody = {"FUSELINE_ADMIN_KEY": ""}
    reader = nobody | {"FUSELINE_INFER_KEY": READER}
    fails_with(admin("models", **nobody), "needs a key", "FUSELINE_INFER_KEY", status=5)
    fails_with(admin("models", "--key", "wrong"), "refused the key", status=5)
    succeeded(admin("models", "--key", READER, **nobody))
    succeeded(admin("models", **reader))
    fails_with(admin("upload", "encoder.onnx", **reader), "its admin key", status=5)


def test_a_large_upload_learns_of_a_wrong_key_before_it_is_sent(admin):
    write(Path("large.onnx"), summing("large.bin"))
    os.truncate(write(Path("large.bin"), b""), size := 256 << 20)
    before = psutil.Process().io_counters().read_chars
    fails_with(admin("upload", "large.onnx", "--key", READER), "its admin key", status=5)
    assert psutil.Process().io_counters().read_chars - before < size


def test_an_address_needs_no_scheme_and_loopback_goes_past_a_proxy(admin, guarded):
    address = f"127.0.0.1:{guarded.http.base_url.port}/"
    with other_server(502, "") as (proxy, methods):
        succeeded(admin("models", "--url", address, http_proxy=proxy, no_proxy="", NO_PROXY=""))
    assert methods == []


@pytest.mark.parametrize("command", REMOTE)
def test_a_service_that_is_down_is_a_sentence(fuseline, command):
    fails_with(fuseline(*command), os.environ["FUSELINE_URL"], "fuseline serve", status=4)


@pytest.mark.parametrize("command", REMOTE)
@pytest.mark.parametrize(
    ("status", "body"), [(200, "<html>"), (200, '{"models": 3}'), (404, "[]"), (302, "")]
)
def test_another_server_is_told_from_fuseline_and_gets_no_change(fuseline, command, status, body):
    with other_server(status, body, Location="/login") as (url, methods):
        fails_with(fuseline(*command, "--url", url), "not as Fuseline", str(status), status=4)
    assert methods == ["GET"]


def test_what_a_server_says_shows_as_text(fuseline):
    with other_server(400, json.dumps({"error": HOSTILE, "code": "odd"})) as (url, _):
        fails_with(fuseline("models", "--url", url), HOSTILE_AS_TEXT)
    numbers = "version default_version workers max_batch_tokens max_queue timeout_ms"
    view = dict.fromkeys(numbers.split(), 1) | dict.fromkeys(["name", "device", "error"], HOSTILE)
    listed = {"models": [view | {"state": "failed", "versions": [1]}]}
    with other_server(200, json.dumps(listed)) as (url, _):
        table = succeeded(fuseline("models", "--url", url))
        as_json = succeeded(fuseline("models", "--url", url, "--json"))
    assert table.count(HOSTILE_AS_TEXT) == 4
    assert json.loads(as_json) == listed
    assert (table + as_json).replace("\n", "").isprintable()


@pytest.mark.slow
def test_an_upload_or_a_delete_that_breaks_callers_warns_and_succeeds(admin, guarded):
    guarded.serve("unfit", adder(1))
    Path("unfit.onnx").write_bytes(parse("g (int64[n] x) => (int64[n] z) { z = Neg(x) }"))
    result = admin("upload", "unfit.onnx", "--json", *QUICKLY)
    assert json.loads(succeeded(result))["warnings"] == ["The output 'y' of version 1 is gone."]
    assert result.stderr.endswith("warning: The output 'y' of version 1 is gone.\n")
    result = admin("delete", "unfit", "--version", 2)
    assert succeeded(result) == "Deleted unfit version 2\n"
    assert result.stderr == "warning: The output 'z' of version 2 is gone.\n"
    assert admin("delete", "unfit", "--version", 1).stderr == ""
