"""`serve --model-repository`, asked by tritonclient over both transports."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import onnx
import pytest
from tritonclient.grpc import InferRequestedOutput, service_pb2

from tests import text_models
from tests.service import triton_client
from tests.service.harness import (
    COUNTER,
    FOR_EVER,
    adder,
    ended,
    eventually,
    expect,
    parse,
    paused,
    refused,
    running,
)
from tests.service.stored import children_in
from tests.service.triton_grpc import GRPC, connect, failing, stub_for, tensor

UNTUNED = 'parameters { key: "tuning" value { string_value: "off" } }\n'
WEIGHTS = np.arange(12, dtype=np.float32).reshape(4, 3) * [1, -1, 0.5]
CLASSIFIER = """
name: "classifier"  # as Triton Inference Server's own examples are written
platform: "onnxruntime_onnx"
max_batch_size : 4
default_model_filename: "net.onnx"
input [
  { name: "x" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [ 1, 2, 2 ] reshape { shape: [ 4 ] } }
]
output [ { name: "y" data_type: TYPE_FP32 dims: [ 3 ] label_filename: "labels.txt" } ]
instance_group [ { count: 2 kind: KIND_CPU } ]
dynamic_batching {
  preferred_batch_size: [ 2, 4 ]
  max_queue_delay_microseconds: 100
  default_queue_policy { max_queue_size: 5 default_timeout_microseconds: 4000000 }
}
optimization { graph { level: 1 } }
parameters { key: "intra_op_thread_count" value: { string_value: "2" } }
model_warmup [
  { name: "zeros" batch_size: 4 count: 2
    inputs { key: "x" value { data_type: TYPE_FP32 dims: [ 1, 2, 2 ] zero_data: true } } },
  { name: "real" batch_size: 1
    inputs { key: "x" value { data_type: TYPE_FP32 dims: [ 1, 2, 2 ] input_data_file: "x" } } }
]
"""
UNAVAILABLE = {
    "pipeline": ({"config.pbtxt": 'platform: "ensemble" ensemble_scheduling {}'}, "no ensembles"),
    "script": ({"1/model.py": ""}, "1/model.py needs the Python back end"),
    "stateful": ({"config.pbtxt": "sequence_batching {}", "2/model.onnx": ""}, "no sequences"),
    "typo": ({"config.pbtxt": "\nmax_batch: 1", "1/model.onnx": ""}, "at 2:1"),
    "empty": ({"config.pbtxt": ""}, "no version"),
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def write_classifier(folder):
    graph = "g (float[n, 4] x) => (float[n, 3] y, float[n, 4] z) { y = MatMul(x, w) z = Neg(x) }"
    model = onnx.load_from_string(parse(graph))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(WEIGHTS), "w"))
    files = {"labels.txt": "cat\ndog\nfox\n", "warmup/x": np.ones(4, np.float32).tobytes()}
    write(folder, files | {"config.pbtxt": CLASSIFIER + UNTUNED})
    (inner := folder / "7/net.onnx").mkdir(parents=True)
    onnx.save(model, inner / "model.onnx", save_as_external_data=True, size_threshold=0)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_classifier(root / "classifier")
    versions = {f"{number}/model.onnx": adder(int(number)) for number in ("1", "2", "3", "04")}
    policy = "version_policy: { specific: { versions: [1, 3] } }"
    write(root / "sum", versions | {"config.pbtxt": UNTUNED + policy})
    for name, (files, _) in UNAVAILABLE.items():
        write(root / name, files)
    write(root, {"README.md": "", "lost+found/a": "", ".git/1/a": "", "caf\udce9/1/a": ""})
    return root


@pytest.fixture(scope="module")
def service(root, tmp_path_factory):
    before = contents(root)
    with running(tmp_path_factory.mktemp("own"), "--model-repository", root, *GRPC) as service:
        service.first_workers = service.children()
        assert contents(root) == before
        yield service
        assert "Traceback" not in service.log.read_text()


@pytest.fixture(scope="module")
def client(service):
    with connect(service) as connected:
        yield connected


def added(client, name, version=""):
    result = client.infer(name, [tensor("x", np.zeros(1, np.int64))], version)
    return result.as_numpy("y")[0], result.get_response().model_version


def index(client):
    return {
        (m.name, m.version): (m.state, m.reason) for m in client.get_model_repository_index().models
    }


def test_versions_keep_their_numbers_and_are_all_loaded_once_it_is_ready(service, client):
    assert len(service.first_workers) == 2 + 2
    assert [added(client, "sum", v) for v in ("", "1", "3")] == [(3, "3"), (1, "1"), (3, "3")]
    assert client.get_model_metadata("sum").versions == ["1", "3"]
    with failing("NOT_FOUND", "its versions are: 1, 3"):
        added(client, "sum", "2")
    assert not any(service.data.glob("store/models/*"))


def test_a_model_that_needs_what_we_lack_is_listed_with_the_reason(service, client):
    found = {name: entry for (name, _), entry in index(client).items()}
    assert found.keys() == {"classifier", "sum", *UNAVAILABLE}
    for name, (_, reason) in UNAVAILABLE.items():
        assert found[name][0] == "UNAVAILABLE"
        assert reason in found[name][1]
        assert reason in service.get(f"/models/{name}")["error"]
        assert not client.is_model_ready(name)
        with failing("UNAVAILABLE", reason):
            added(client, name)


def test_clients_see_the_configs_tensors_and_labels(service, client):
    x = np.arange(8, dtype=np.float32).reshape(2, 1, 2, 2)
    y = x.reshape(2, 4) @ WEIGHTS
    result = client.infer("classifier", [tensor("x", x)])
    assert [out.name for out in result.get_response().outputs] == ["y"]
    assert (result.as_numpy("y") == y).all()
    assert (service.answer("classifier", {"x": x}) == y).all()
    best = client.infer("classifier", [tensor("x", x)], outputs=[InferRequestedOutput("y", 2)])
    assert best.as_numpy("y")[0].tolist() == [b"42.000000:0:cat", b"27.000000:2:fox"]
    assert client.get_model_metadata("classifier").inputs[0].shape == [-1, 1, 2, 2]
    with failing("INVALID_ARGUMENT", "max_batch_size is 4"):
        client.infer("classifier", [tensor("x", np.tile(x, (3, 1, 1, 1)))])
    with failing("INVALID_ARGUMENT", "has the shape [2, 4]"):
        client.infer("classifier", [tensor("x", x.reshape(2, 4))])


def test_the_config_comes_back_over_both_transports(service, client):
    config = service.get("/v2/models/classifier/config")
    assert (config["max_batch_size"], config["input"][0]["reshape"]) == (4, {"shape": [4]})
    assert (config["input"][0]["format"], config["input"][0]["dims"]) == ("FORMAT_NCHW", [1, 2, 2])
    other = client.get_model_config("classifier").config
    assert (other.max_batch_size, other.output[0].label_filename) == (4, "labels.txt")
    assert other.dynamic_batching.default_queue_policy.max_queue_size == 5
    # Some clients keep their own data, such as class names, in the parameters.
    assert other.parameters["intra_op_thread_count"].string_value == "2"


def test_tuning_fields_get_one_line_and_each_worker_runs_the_warm_up(service):
    log = service.log.read_text()
    (line,) = (line for line in log.splitlines() if "only tune" in line)
    for field in ("preferred_batch_size", "max_queue_delay", "optimization", "intra_op_thread"):
        assert field in line
    assert log.count("is warm, after 3 runs of its config's samples") == 2


def test_loading_the_reported_config_changes_nothing(service, client):
    workers, config = service.children(), client.get_model_config("classifier", as_json=True)
    client.load_model("classifier", config=json.dumps(config["config"]))
    assert service.children() == workers
    assert client.get_model_config("classifier", as_json=True) == config


def test_the_queue_keeps_to_its_length_its_wait_and_the_batch_size(service, client):
    def ask():
        return service.infer("classifier", {"x": np.ones((2, 1, 2, 2))})

    def fill(pool, stack):
        for worker in service.children():
            stack.enter_context(paused(worker))
        requests = [pool.submit(ask) for _ in range(7)]
        eventually(lambda: service.metric("fuseline_queue_depth") == 5)  # two are on the workers
        refused(ask(), 429, "queue_full", "5 requests")
        return requests

    with ThreadPoolExecutor(8) as pool:
        with ExitStack() as stack:
            requests = fill(pool, stack)
            eventually(lambda: sum(each.done() for each in requests) == 5)
            for each in filter(lambda each: each.done(), requests):
                refused(each.result(), 504, "deadline_exceeded", "default_timeout_microseconds")
        assert sum(each.result().is_success for each in requests) == 2  # a run is not cut short
        with ExitStack() as stack:
            requests = fill(pool, stack)
        assert all(each.result().is_success for each in requests)
    (stats,) = client.get_inference_statistics("classifier").model_stats
    assert max(batch.batch_size for batch in stats.batch_stats) == 4


def test_the_repository_is_read_only_and_other_names_are_not(service, client):
    refused(service.upload("sum", adder(9)), 400, "read_only", "--model-repository")
    refused(service.http.delete("/models/sum"), 400, "read_only")
    refused(service.http.post("/models/sum/replan"), 400, "read_only")
    with failing("INVALID_ARGUMENT", "read only"):
        client.load_model("sum", config="{}", files={"file:1/model.onnx": adder(9)})
    with failing("NOT_FOUND"):
        client.load_model("../sum")
    client.unload_model("sum")
    assert index(client)["sum", "3"] == ("UNAVAILABLE", "unloaded")
    expect(service.http.patch("/models/sum", json={"default_version": 1}), 200)
    assert added(client, "sum") == (1, "1")


@pytest.mark.slow
def test_load_reads_the_folder_again_and_a_bad_folder_changes_nothing(tmp_path):
    root = tmp_path / "models"
    write(root / "m", {"1/model.onnx": adder(1), "config.pbtxt": UNTUNED})
    with (
        running(tmp_path, "--model-repository", root, *GRPC) as service,
        connect(service) as client,
    ):
        (first,) = service.children()
        client.load_model("m")
        assert service.children() == {first}

        write(root / "m", {"5/model.onnx": adder(5)})
        client.load_model("m")
        assert index(client) == {("m", "5"): ("READY", "")}
        assert added(client, "m") == (5, "5")
        eventually(lambda: ended(first))

        serving = service.children()
        warm_up = 'model_warmup { name: "w" inputs { key: "x" value { dims: [1, 1, 1] } } }'
        for files, words in (
            ({"6/model.onnx": b"no model"}, "ONNX"),
            ({"6/model.onnx": adder(6), "config.pbtxt": 'input { name: "z" }'}, "input 'z'"),
            ({"config.pbtxt": UNTUNED + warm_up}, "model_warmup sample 'w' failed"),
        ):
            write(root / "m", files)
            with failing("INVALID_ARGUMENT", words):
                client.load_model("m")
            assert added(client, "m") == (5, "5")
            assert service.children() == serving

        untuned = {"parameters": {"tuning": {"string_value": "off"}}}
        client.load_model("m", config=json.dumps(untuned | {"version_policy": {"all": {}}}))
        assert [added(client, "m", v)[0] for v in ("1", "5", "")] == [1, 5, 6]

        write(root / "new", {"2/model.onnx": adder(2)})
        assert index(client)["new", ""] == ("UNAVAILABLE", "its folder is new; load it")
        with triton_client.connect(service) as over_http:
            assert over_http.get_model_repository_index()[-1]["name"] == "new"
        with ThreadPoolExecutor(1) as pool:
            load = pool.submit(service.http.post, "/v2/repository/models/new/load")
            with paused(eventually(lambda: children_in(service, "build_process")).pop()):
                assert index(client)["new", ""] == ("LOADING", "")
        expect(load.result(), 200)
        assert [key for key in index(client) if key[0] == "new"] == [("new", "2")]
        assert added(client, "new") == (2, "2")


@pytest.mark.slow
def test_a_load_goes_on_after_its_client_has_left(tmp_path):
    root = tmp_path / "models"
    write(root / "m", {"1/model.onnx": COUNTER, "config.pbtxt": UNTUNED})
    with (
        running(tmp_path, "--model-repository", root, *GRPC) as service,
        connect(service) as client,
        stub_for(service) as stub,
    ):
        (old,) = service.children()
        with service.unanswered("m", FOR_EVER):  # so the load waits for the old version to drain
            write(root / "m", {"2/model.onnx": adder(2)})
            request = service_pb2.RepositoryModelLoadRequest(model_name="m")
            call = stub.RepositoryModelLoad.future(request)
            eventually(lambda: ("m", "2") in index(client))
            assert call.cancel()
            stub.ServerLive(service_pb2.ServerLiveRequest())  # the cancelling has arrived by now
        eventually(lambda: ended(old))
        assert added(client, "m") == (2, "2")


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_a_restart_builds_nothing_and_stored_models_are_kept(tmp_path, shared):
    root = tmp_path / "models"
    store = ("--store", tmp_path / "store") if shared else ()
    write(root / "m", {"3/model.onnx": adder(3), "config.pbtxt": UNTUNED})
    write(root / "gone", {"1/model.onnx": adder(77), "config.pbtxt": UNTUNED})
    with running(tmp_path, *store) as service:
        service.serve("m", adder(10))
    with running(tmp_path, *store, "--model-repository", root) as service:
        assert "the stored model 'm' is hidden" in service.log.read_text()
        service.serve("uploaded", adder(20))
        assert [service.answer(name, {"x": [0]}) for name in ("m", "uploaded")] == [3, 20]
    shutil.rmtree(root / "gone")
    with running(tmp_path, *store, "--model-repository", root) as service:
        assert [model["name"] for model in service.get("/models")["models"]] == ["m", "uploaded"]
        assert service.metric("fuseline_plan_cache_requests_total", result="miss") == 0
        assert service.answer("m", {"x": [0]}) == 3
        eventually(lambda: adder(77) not in service.stored().values())
    with running(tmp_path, *store) as service:
        assert service.answer("m", {"x": [0]}) == 10


def test_a_repository_that_is_missing_stops_the_start(tmp_path):
    flags = ("--model-repository", tmp_path / "absent")
    with pytest.raises(RuntimeError, match="--model-repository"), running(tmp_path, *flags):
        pass


@pytest.mark.slow
def test_pooling_takes_the_tokenizer_beside_the_file(tmp_path):
    folder = tmp_path / "models/embedder"
    pooling = 'parameters { key: "pooling" value { string_value: "mean" } }'
    write(folder, {"config.pbtxt": UNTUNED + pooling})
    text_models.export(folder / "1", text_models.encoder())
    texts = [text_models.sentence(5, seed) for seed in range(5)]
    with running(tmp_path, "--model-repository", folder.parent) as service:
        expect(text_models.upload_folder(service, "uploaded", folder / "1", pooling="mean"), 201)
        ours, uploaded = (
            expect(service.http.post("/v1/embeddings", json={"model": name, "input": texts}), 200)
            for name in ("embedder", "uploaded")
        )
    for one, other in zip(ours["data"], uploaded["data"], strict=True):
        np.testing.assert_allclose(one["embedding"], other["embedding"], atol=1e-5)
